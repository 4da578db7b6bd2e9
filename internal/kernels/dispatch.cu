// Tokens to their experts' rows and back. All three kernels go token by token, so a token is read or written
// once and each of its rows once, and no sum needs an atomic.
//
// Parameters: T; V elements to a pack; K choices to a token; WEIGHTED; Index.

using W = Wide<T>;
using Row = Pack<T, V>;

INLINE W weight_of(const T* weights, Index choice) { return WEIGHTED ? widen(weights[choice]) : W(1); }

// A thread takes one pack of a token. Then the warps share out the rows that have no token, and clear them.
KERNEL(256) dispatch_rows(const u32* places, const u32* tokens, const Row* x, const T* weights, T* rows, Index n, Index r, Index packs) {
  await_previous_kernel();
  const Index thread = thread_index<Index>(), token = thread / packs;
  if (token < n) {
    const Row own = x[thread];
#pragma unroll 8
    for (int j = 0; j < K; j++) {
      const u32 place = places[token * K + j];
      W scaled[V];
      UNROLLED(i, V) scaled[i] = own[i] * weight_of(weights, token * K + j);
      if (place < r) store(rows + (u64(place) * packs + thread % packs) * V, scaled);
    }
  }
  const W zeros[V] = {};
  for (Index row = thread / 32; row < r; row += gridDim.x * (256 / 32)) {
    if (tokens[row] < n) continue;
    for (Index pack = thread % 32; pack < packs; pack += 32) store(rows + (u64(row) * packs + pack) * V, zeros);
  }
}

KERNEL(256) combine_rows(const u32* places, const u32*, const Row* rows, const T* weights, T* y, Index n, Index r, Index packs) {
  await_previous_kernel();
  constexpr int BATCH = K < 8 ? K : 8; // rows in flight
  const Index thread = thread_index<Index>(), token = thread / packs;
  if (token >= n) return;
  W sum[V] = {};
  for (int first = 0; first < K; first += BATCH) {
    Row terms[BATCH] = {};
    UNROLLED(j, BATCH) {
      const u32 place = first + j < K ? places[token * K + first + j] : ~0u;
      if (place < r) terms[j] = rows[u64(place) * packs + thread % packs];
    }
    UNROLLED(j, BATCH) if (first + j < K) UNROLLED(i, V) sum[i] += terms[j][i] * weight_of(weights, token * K + first + j);
  }
  store(y + u64(thread) * V, sum);
}

// A warp takes one choice. Its neighbours read the same token, which the L1 cache then serves.
KERNEL(256) choice_dots(const u32* places, const Row* rows, const Row* x, T* dots, Index n, Index r, Index packs) {
  await_previous_kernel();
  const Index choice = Index(blockIdx.x) * (256 / 32) + threadIdx.x / 32;
  if (choice >= n * K) return;
  const u32 place = places[choice];
  W sum[1] = {};
#pragma unroll 4
  for (Index pack = threadIdx.x % 32; place < r && pack < packs; pack += 32) {
    const Row row = rows[u64(place) * packs + pack], token = x[choice / K * packs + pack];
    UNROLLED(i, V) sum[0] += row[i] * token[i];
  }
  across<32>(sum, Add());
  if (threadIdx.x % 32 == 0) dots[choice] = narrow<T>(sum[0]);
}
