// Reduces the middle dimension of [outer, length, inner]. When there are too few results to fill the
// GPU, each is split into parts, which a second launch folds: unlike atomics, that fixes the order.
//
// Parameters: T, Out and the accumulator A; V elements to a pack; REDUCER; LANES threads to a result;
// COLUMNS, unless inner is 1.

enum { SUM, MAX, MIN, PROD, SUM_SQUARES };
constexpr int THREADS = 256;

template <class U = A> INLINE U identity() {
  if constexpr (REDUCER != MAX && REDUCER != MIN) return REDUCER == PROD;
  else if constexpr (is_float<U>) return REDUCER == MAX ? -infinity<U>() : infinity<U>();
  else return REDUCER == MAX ? -0x7fffffffffffffff - 1 : 0x7fffffffffffffff;
}

struct Combine {
  INLINE A operator()(A a, A b) const {
    if (REDUCER == MAX) return a > b || a != a ? a : b;
    if (REDUCER == MIN) return a < b || a != a ? a : b;
    return REDUCER == PROD ? a * b : a + b;
  }
};

INLINE void absorb(A& total, A x) { total = Combine()(total, REDUCER == SUM_SQUARES ? x * x : x); }

#if COLUMNS

// A block takes THREADS / LANES packs of columns, and LANES rows of them at a time.
KERNEL(THREADS) fold(const T* x, Out* out, i64 length, i64 inner, i64 parts) {
  await_previous_kernel();
  constexpr int ACROSS = THREADS / LANES;
  const u32 tiles = (inner / V + ACROSS - 1) / ACROSS, result = blockIdx.x / tiles;
  const int lane = threadIdx.x / ACROSS;
  const i64 column = (i64(blockIdx.x % tiles) * ACROSS + threadIdx.x % ACROSS) * V;
  const i64 outer = result / u32(parts), first = result % u32(parts) * LANES + lane;

  A totals[V];
  UNROLLED(j, V) totals[j] = identity();
  if (column < inner) {
    each_pack<V>(x + outer * length * inner + column, first * inner, length * inner, parts * LANES * inner,
                 [&](i64, Pack<T, V> pack) { UNROLLED(j, V) absorb(totals[j], pack[j]); });
  }
  __shared__ A shared[V][THREADS];
#pragma unroll
  for (int half = LANES / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) UNROLLED(j, V) shared[j][threadIdx.x] = totals[j];
    __syncthreads();
    if (lane < half) UNROLLED(j, V) totals[j] = Combine()(totals[j], shared[j][threadIdx.x + half * ACROSS]);
  }
  if (lane == 0 && column < inner) store(out + result * inner + column, totals);
}

#else

KERNEL(THREADS) fold(const T* x, Out* out, i64 length, i64 outer, i64 parts) {
  await_previous_kernel();
  const i64 result = thread_index<i64>() / LANES;
  const int lane = threadIdx.x % LANES;
  const bool live = result < outer * parts;

  A totals[V];
  UNROLLED(j, V) totals[j] = identity();
  if (live) {
    const T* row = x + result / parts * length;
    const i64 first = result % parts * LANES + lane, step = parts * LANES, packed = length / V * V;
    each_pack<V>(row, first * V, packed, step * V,
                 [&](i64, Pack<T, V> pack) { UNROLLED(j, V) absorb(totals[j], pack[j]); });
    for (i64 i = packed + first; i < length; i += step) absorb(totals[0], widen(row[i]));
  }
  A total[] = {totals[0]};
  UNROLLED(j, V - 1) total[0] = Combine()(total[0], totals[j + 1]);
  across<LANES>(total, Combine());
  if (live && lane == 0) store(out + result, total);
}

#endif
