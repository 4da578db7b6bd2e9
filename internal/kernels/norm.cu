// Layer and RMS normalisation, and their gradient. A group of threads keeps a row in registers, so
// memory is read once however many passes the statistics take. The gradient recomputes them, and in
// the same pass sums each block's share of the gradients of gain and bias.
//
// Parameters: T; V elements to a pack; WIDTH; LANES threads to a row, with ITEMS packs each; HELD, if
// those fit in registers (else LANES is a whole block); CENTERED; ADDS a bias or an addend; GRADIENT;
// SUMS of columns: none, those of gain and bias, or those and dx's; Format, the 8-bit float for which the first result's scale is found, or void.

using W = Wide<T>;
constexpr int THREADS = LANES < 256 ? 256 : LANES, ROWS = THREADS / LANES, KEPT = HELD ? ITEMS : 1;
constexpr W SHARE = W(1) / WIDTH;

INLINE i64 column(int item) { return (i64(item) * LANES + threadIdx.x % LANES) * V; }

#define EACH_ITEM(i) \
  _Pragma("unroll KEPT") for (int i = 0; i < ITEMS; i++) if (i < WIDTH / (LANES * V) || column(i) < WIDTH)

// A Row is one thread's packs of a row.
struct Row {
  const T* from;
  Pack<T, V> held[KEPT];
  INLINE Row(const T* from) : from(from) {
    if (HELD) EACH_ITEM(i) held[i] = load<V>(from + column(i));
  }
  INLINE Pack<T, V> operator[](int i) const { return HELD ? held[i] : load<V>(from + column(i)); }
};

INLINE W mean_of(const Row& x) {
  if (!CENTERED) return 0;
  W sum[] = {0};
  EACH_ITEM(i) {
    const auto pack = x[i];
    UNROLLED(j, V) sum[0] += pack[j];
  }
  across<LANES>(sum, Add());
  return sum[0] / WIDTH;
}

#if !GRADIENT

KERNEL(THREADS) norm_rows(const T* xs, const T* gain, const T* bias, T* ys, i64 rows, f64 eps, f32* y_scale) {
  await_previous_kernel();
  ScaleSearch<Format> search(y_scale);
  const i64 row = thread_index<i64>() / LANES, start = min(row, rows - 1) * WIDTH;
  const Row x(xs + start);
  const W mean = mean_of(x);
  W squares[] = {0};
  EACH_ITEM(i) {
    const auto pack = x[i];
    UNROLLED(j, V) squares[0] += (pack[j] - mean) * (pack[j] - mean);
  }
  across<LANES>(squares, Add());
  const W scale = rsqrt(squares[0] * SHARE + W(eps));
  if (row < rows) EACH_ITEM(i) {
    const auto pack = x[i], g = load<V>(gain + column(i));
    W y[V];
    UNROLLED(j, V) y[j] = (pack[j] - mean) * scale * g[j];
    if (ADDS) {
      const auto b = load<V>(bias + column(i));
      UNROLLED(j, V) y[j] += b[j];
    }
    store(ys + start + column(i), y);
    search.see(y);
  }
  search.finish<THREADS>();
}

#else

// A ColumnSums adds up a thread's columns over the rows that its block takes, if it is among the SUMS.
template <int INDEX> struct ColumnSums {
  static constexpr bool WANTED = INDEX < SUMS;
  W* partial;
  W held[KEPT][V] = {};
  INLINE ColumnSums(W* partials) : partial(partials + i64(INDEX * gridDim.x + blockIdx.x) * WIDTH) {
    if (WANTED && !HELD) EACH_ITEM(i) store(partial + column(i), held[0]);
  }
  INLINE void add(int i, int j, W term) {
    if (WANTED) (HELD ? held[i][j] : partial[column(i) + j]) += term;
  }
  INLINE void finish() {
    if (!WANTED || !HELD) return;
    __shared__ W shared[V][THREADS];
    UNROLLED(i, KEPT) {
      if (ROWS > 1) {
        __syncthreads();
        UNROLLED(j, V) shared[j][threadIdx.x] = held[i][j];
        __syncthreads();
      }
      if (threadIdx.x >= LANES || column(i) >= WIDTH) continue;
      for (int other = threadIdx.x + LANES; other < THREADS; other += LANES) UNROLLED(j, V) held[i][j] += shared[j][other];
      store(partial + column(i), held[i]);
    }
  }
};

// A block has too few rows in flight to keep memory busy, so it calls its next ones into the L2 cache.
INLINE void prefetch_row(const T* from) {
  constexpr int LINE = 128 / sizeof(T);
  for (int at = threadIdx.x % LANES * LINE; at < WIDTH; at += LANES * LINE) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + at));
}

// partials is [SUMS, blocks, WIDTH]: the gain's, the bias's, and then dx's.
KERNEL(THREADS, (SUMS == 0 && ITEMS <= 2 && !CENTERED ? 1024 : 512) / THREADS) norm_grad(const T* xs, const T* gain, const T* dys, const T* addends, T* dxs, W* partials,
                                         i64 rows, f64 eps, f32* dx_scale) {
  await_previous_kernel();
  ScaleSearch<Format> search(dx_scale);
  ColumnSums<0> d_gain(partials);
  ColumnSums<1> d_bias(partials);
  ColumnSums<2> totals(partials);
  for (i64 first = i64(blockIdx.x) * ROWS; first < rows; first += i64(gridDim.x) * ROWS) {
    const i64 row = first + threadIdx.x / LANES, start = min(row, rows - 1) * WIDTH;
    const Row x(xs + start), dy(dys + start), addend(ADDS ? addends + start : xs + start);
    if (const i64 next = row + i64(gridDim.x) * ROWS; SUMS > 0 && next < rows) {
      prefetch_row(xs + next * WIDTH), prefetch_row(dys + next * WIDTH);
      if (ADDS) prefetch_row(addends + next * WIDTH);
    }
    const W mean = mean_of(x);
    W sums[CENTERED ? 3 : 2] = {};
    EACH_ITEM(i) {
      const auto xi = x[i], dyi = dy[i], g = load<V>(gain + column(i));
      UNROLLED(j, V) {
        const W centered = xi[j] - mean, scaled = dyi[j] * g[j];
        sums[0] += centered * centered;
        sums[1] += scaled * centered;
        if (CENTERED) sums[2 * CENTERED] += scaled;
      }
    }
    across<LANES>(sums, Add());
    if (row >= rows) continue;
    const W scale = rsqrt(sums[0] * SHARE + W(eps));
    const W along = sums[1] * SHARE * scale, level = CENTERED ? sums[2 * CENTERED] * SHARE : 0;
    EACH_ITEM(i) {
      const auto xi = x[i], dyi = dy[i], g = load<V>(gain + column(i)), extra = addend[i];
      W dx[V];
      UNROLLED(j, V) {
        const W unit = (xi[j] - mean) * scale;
        dx[j] = (dyi[j] * g[j] - level - unit * along) * scale + (ADDS ? extra[j] : 0);
        d_gain.add(i, j, dyi[j] * unit);
        d_bias.add(i, j, dyi[j]);
        totals.add(i, j, dx[j]);
      }
      store(dxs + start + column(i), dx);
      search.see(dx);
    }
  }
  search.finish<THREADS>();
  d_gain.finish();
  d_bias.finish();
  totals.finish();
}

// A block of 32 by 32 threads sums 32 columns of the partials; blockIdx.y picks the result.
KERNEL(1024) sum_partials(const W* partials, W* d_gain, W* d_bias, W* totals, i64 blocks) {
  await_previous_kernel();
  __shared__ W shared[32][33];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const i64 first = i64(blockIdx.x) * 32;
  W sum[] = {0};
  if (first + lane < WIDTH) {
    each_pack<1>(partials + blockIdx.y * blocks * WIDTH + first + lane, warp * WIDTH, blocks * WIDTH, 32 * WIDTH,
                 [&](i64, Pack<W, 1> term) { sum[0] += term[0]; });
  }
  shared[warp][lane] = sum[0];
  __syncthreads();
  sum[0] = shared[lane][warp];
  across<32>(sum, Add());
  if (lane == 0 && first + warp < WIDTH) (blockIdx.y == 0 ? d_gain : blockIdx.y == 1 ? d_bias : totals)[first + warp] = sum[0];
}

#endif
