// Cuts rows of segments or chunks into the pieces that cuDNN's ragged attention takes for sequences, and lists
// what is left over for attention.cu. A block works on one row.
//
// Parameters: CAUSAL; SEGMENTED; TENSORS that have offsets; SHORT_PIECE.

constexpr int THREADS = 1024;

// A Leftover is a query with the keys that it may see, or a key with the queries that may see it.
struct Leftover { int position, first, end; };

// Query i stands at key position first + i. The results are the arrays of the Go type Ragged, with a part for each row.
struct Problem {
  i64 seq, keys, first, window, chunk, slots;
  const int *query_segments, *key_segments;
  int *query_lengths, *key_lengths, *run_starts, *query_counts, *key_counts;
  Leftover *left_queries, *left_keys;
  struct { i64* offsets; i64 pitch, holds_keys; } tensors[TENSORS];
};

// A Piece is the queries of one run of positions, and the keys that they see.
struct Piece { int first_query, end_query, first_key, end_key; };

struct Sums { int before, total; };

// prefix_sums adds up a number from each thread of the block.
INLINE Sums prefix_sums(int own) {
  __shared__ int of_warp[THREADS / 32];
  int through = own;
  UNROLLED(step, 5) {
    const int earlier = __shfl_up_sync(WHOLE_WARP, through, 1 << step);
    if (threadIdx.x % 32 >= 1 << step) through += earlier;
  }
  __syncthreads();
  if (threadIdx.x % 32 == 31) of_warp[threadIdx.x / 32] = through;
  __syncthreads();
  Sums sums = {through - own, 0};
  UNROLLED(warp, THREADS / 32) sums.before += warp < threadIdx.x / 32 ? of_warp[warp] : 0, sums.total += of_warp[warp];
  return sums;
}

// A Share is one thread's part of so many things.
struct Share {
  int first, end;
  INLINE Share(int count) {
    const i64 each = (count + THREADS - 1) / THREADS;
    first = min(threadIdx.x * each, i64(count)), end = min(first + each, i64(count));
  }
};

// A run is the positions in a row that share their segment and their chunk.
struct Row {
  const Problem& p;
  int* starts; // of the runs, and then the end of the last

  INLINE int segment(int key) const { return SEGMENTED ? p.key_segments[blockIdx.x * p.keys + key] : 0; }
  INLINE bool starts_run(int key) const { return key % int(p.chunk) == 0 || segment(key) != segment(key - 1); }

  // Padding has no queries, and so sees no keys.
  INLINE Piece piece(int run) const {
    const int start = starts[run], end = starts[run + 1], first = max(start, int(p.first)), last = min(end, int(p.first + p.seq));
    if (first >= last || segment(start) < 0) return {};
    return {first - int(p.first), last - int(p.first), CAUSAL ? max(start, first - int(p.window) + 1) : start, CAUSAL ? last : end};
  }

  // A row is regular if each segment is in one place, and the queries have the ids of the keys where they stand.
  INLINE bool regular(int runs) const {
    if (!SEGMENTED) return true;
    bool odd = false, unsorted = false;
    for (int query = threadIdx.x; query < p.seq; query += THREADS) {
      odd |= p.first + query >= p.keys || p.query_segments[blockIdx.x * p.seq + query] != segment(p.first + query);
    }
    for (int run = 1 + threadIdx.x; run < runs; run += THREADS) unsorted |= u32(segment(starts[run])) < u32(segment(starts[run] - 1));
    if (__syncthreads_or(unsorted)) {
      for (int run = 1 + threadIdx.x; run < runs; run += THREADS) {
        const int own = segment(starts[run]);
        if (own < 0 || own == segment(starts[run] - 1)) continue;
        for (int earlier = 0; earlier < run; earlier++) odd |= segment(starts[earlier]) == own;
      }
    }
    return !__syncthreads_or(odd);
  }
};

INLINE void fill_slot(const Problem& p, int slot, Piece piece) {
  const i64 at = blockIdx.x * p.slots + slot;
  if (slot < p.slots) p.query_lengths[at] = piece.end_query - piece.first_query, p.key_lengths[at] = piece.end_key - piece.first_key;
  const i64 query = blockIdx.x * p.seq + piece.first_query, key = blockIdx.x * p.keys + piece.first_key;
  UNROLLED(i, TENSORS) p.tensors[i].offsets[at] = p.tensors[i].pitch * (p.tensors[i].holds_keys ? key : query);
}

KERNEL(THREADS) cut_rows(const Problem p) {
  await_previous_kernel();
  __shared__ int query_count, key_count;
  if (threadIdx.x == 0) query_count = key_count = 0;
  const int seq = p.seq, keys = p.keys;
  const Row row = {p, p.run_starts + blockIdx.x * (p.keys + 1)};

  const Share positions(keys);
  int count = 0;
  for (int key = positions.first; key < positions.end; key++) count += row.starts_run(key);
  const Sums runs = prefix_sums(count);
  for (int key = positions.first, run = runs.before; key < positions.end; key++) {
    if (row.starts_run(key)) row.starts[run++] = key;
  }
  if (threadIdx.x == 0) row.starts[runs.total] = keys;
  __syncthreads();
  const bool regular = row.regular(runs.total);

  // If the slots are too few for every piece, the shortest go without. A first piece may have many earlier keys.
  const Share own_runs(runs.total);
  int least = 1;
  const auto gets_slot = [&](Piece piece) {
    return regular && piece.end_query - piece.first_query >= (piece.first_query == 0 ? 1 : least);
  };
  const auto count_slots = [&] {
    int count = 0;
    for (int run = own_runs.first; run < own_runs.end; run++) count += gets_slot(row.piece(run));
    return prefix_sums(count);
  };
  Sums slots = count_slots();
  if (slots.total > p.slots) {
    int too_low = 1, enough = SHORT_PIECE;
    while (enough - too_low > 1) {
      least = (too_low + enough) / 2;
      (count_slots().total > p.slots ? too_low : enough) = least;
    }
    least = enough, slots = count_slots();
  }
  for (int run = own_runs.first, slot = slots.before; run < own_runs.end; run++) {
    if (gets_slot(row.piece(run))) fill_slot(p, slot++, row.piece(run));
  }
  const int ends_batch = blockIdx.x == gridDim.x - 1; // whose offsets have one more entry
  for (int slot = slots.total + threadIdx.x; slot < p.slots + ends_batch; slot += THREADS) fill_slot(p, slot, {seq, seq, keys, keys});

  Leftover *left_queries = p.left_queries + blockIdx.x * p.seq, *left_keys = p.left_keys + blockIdx.x * p.keys;
  if (!regular) {
    for (int query = threadIdx.x; query < seq; query += THREADS) left_queries[query] = {query, 0, keys};
    for (int key = threadIdx.x; key < keys; key += THREADS) left_keys[key] = {key, 0, seq};
    if (threadIdx.x == 0) p.query_counts[blockIdx.x] = seq, p.key_counts[blockIdx.x] = keys;
    return;
  }
  for (int key = positions.first, run = runs.before - 1; key < positions.end; key++) {
    run += row.starts_run(key);
    const Piece piece = row.piece(run);
    const bool served = gets_slot(piece), seen = key >= piece.first_key && key < piece.end_key;
    const int query = key - p.first;
    if (!served && query >= 0 && query < seq) left_queries[atomicAdd(&query_count, 1)] = {query, piece.first_key, piece.end_key};
    if (!served || !seen) left_keys[atomicAdd(&key_count, 1)] = {key, piece.first_query, seen ? piece.end_query : 0};
  }
  __syncthreads();
  if (threadIdx.x == 0) p.query_counts[blockIdx.x] = query_count, p.key_counts[blockIdx.x] = key_count;
}

// cuDNN keeps ragged statistics by token and then by head, so they are transposed on their way in and out.
KERNEL(256) transpose_statistics(const f32* from, f32* to, i64 rows, i64 columns) {
  await_previous_kernel();
  __shared__ f32 tile[32][33];
  const i64 across = (columns + 31) / 32, tiles = across * ((rows + 31) / 32), matrix = blockIdx.x / tiles * rows * columns;
  const i64 top = blockIdx.x % tiles / across * 32, left = blockIdx.x % across * 32, x = threadIdx.x % 32;
  for (int y = threadIdx.x / 32; y < 32; y += 8) {
    if (top + y < rows && left + x < columns) tile[y][x] = from[matrix + (top + y) * columns + left + x];
  }
  __syncthreads();
  for (int y = threadIdx.x / 32; y < 32; y += 8) {
    if (top + x < rows && left + y < columns) to[matrix + (left + y) * rows + top + x] = tile[x][y];
  }
}
