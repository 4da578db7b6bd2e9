// Attention on the tensor cores of any GPU since Ampere, for the 16-bit cases that cuDNN does not serve. A block owns
// ROWS queries or keys, 16 to a warp, and streams the other side past them in tiles. Each pass makes one result, so that
// the sums of a head of 256 fit in registers. The backward passes therefore make the scores three times.
//
// Parameters: those of attention_problem.cu and mma.cu; STEP rows to a streamed tile.

constexpr int THREADS = 128, ROWS = 64;

enum Pass { OUTPUT, QUERY_GRAD, KEY_GRAD, VALUE_GRAD };

// Heads is one head of each token of a sequence.
struct Heads {
  const T* first;
  i64 pitch;
};

// A Tile is LINES heads of N elements in shared memory. Spare bytes after each line keep eight lines in different banks.
template <int LINES, int N> struct Tile {
  static constexpr int WIDTH = (N + 15) / 16 * 16, CHUNKS = WIDTH / 8, LINE_BYTES = 2 * WIDTH + 16;
  u32 address;
  INLINE u32 end() const { return address + LINES * LINE_BYTES; }

  // fetch starts copying the tokens from first on, with zeros from last on.
  INLINE void fetch(Heads from, int first, int last) const {
#pragma unroll 4
    for (int i = threadIdx.x; i < LINES * CHUNKS; i += THREADS) {
      const int line = i / CHUNKS, column = i % CHUNKS * 8;
      const bool inside = first + line < last && column < N;
      const T* source = inside ? from.first + (first + line) * from.pitch + column : from.first;
      copy_chunk(address + line * LINE_BYTES + 2 * column, source, inside);
    }
  }

  // fragment reads 16 lines by 16 columns as four 8 × 8 matrices, with the lines varying first.
  template <bool TRANSPOSED> INLINE void fragment(u32 (&r)[4], int line, int column) const {
    load_fragments<TRANSPOSED>(r, address + (line + threadIdx.x % 16) * LINE_BYTES + 2 * (column + threadIdx.x % 32 / 16 * 8));
  }
};

INLINE void await_tiles() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Of a warp's 16 rows, a thread holds two, and two columns in every eight: [eight][2 × row + column].
INLINE int own_row(int row) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * row; }
INLINE int own_column(int eight, int column) { return 8 * eight + threadIdx.x % 4 * 2 + column; }

// add_dots adds the dot product of each of the warp's own rows with each streamed one.
template <int N> INLINE void add_dots(f32 (&dots)[STEP / 8][4], Tile<ROWS, N> own, Tile<STEP, N> others) {
  UNROLLED(k, own.WIDTH / 16) {
    u32 a[4], b[4];
    own.template fragment<false>(a, threadIdx.x / 32 * 16, 16 * k);
    UNROLLED(j, STEP / 16) {
      others.template fragment<false>(b, 16 * j, 16 * k);
      multiply(dots[2 * j], a, b[0], b[2]), multiply(dots[2 * j + 1], a, b[1], b[3]);
    }
  }
}

// add_weighted adds the streamed rows to each own row's sum.
template <int N, int EIGHTS> INLINE void add_weighted(f32 (&sums)[EIGHTS][4], const f32 (&weights)[STEP / 8][4], Tile<STEP, N> others) {
  UNROLLED(k, STEP / 16) {
    u32 a[4], b[4];
    UNROLLED(i, 4) a[i] = narrow_pair<T>(weights[2 * k + i / 2][i % 2 * 2], weights[2 * k + i / 2][i % 2 * 2 + 1]);
    UNROLLED(j, EIGHTS / 2) {
      others.template fragment<true>(b, 16 * k, 16 * j);
      multiply(sums[2 * j], a, b[0], b[1]), multiply(sums[2 * j + 1], a, b[2], b[3]);
    }
  }
}

struct Span { int first, end; };

// within_segments cuts a span of the other side down to where the ids of the block's own rows occur.
INLINE Span within_segments(Span span, const int* own_ids, int own_count, const int* other_ids, Span* of_warp) {
  constexpr int NONE = 0x7fffffff;
  int least = NONE, most = -1;
  for (int i = threadIdx.x % 32; i < own_count; i += 32) {
    if (own_ids[i] >= 0) least = min(least, own_ids[i]), most = max(most, own_ids[i]);
  }
  least = __reduce_min_sync(WHOLE_WARP, least), most = __reduce_max_sync(WHOLE_WARP, most);
  Span found = {NONE, 0};
#pragma unroll 8
  for (int at = span.first + threadIdx.x; at < span.end; at += THREADS) {
    const int id = other_ids[at];
    if (id >= least && id <= most) found = {min(found.first, at), at + 1};
  }
  found = {__reduce_min_sync(WHOLE_WARP, found.first), __reduce_max_sync(WHOLE_WARP, found.end)};
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = found;
  __syncthreads();
  UNROLLED(warp, THREADS / 32) found = {min(found.first, of_warp[warp].first), max(found.end, of_warp[warp].end)};
  __syncthreads();
  return found;
}

// Every pass takes the same operands, of which some may be null. QUERY_GRAD leaves each row's out·dOut in deltas.
struct Operands {
  const T *qs, *ks, *vs, *outs, *d_outs;
  const f32* sinks;
  f32 *log_sum_exp, *deltas;
  T* results;
  i64 result_pitch;
  Problem problem;
};

template <Pass PASS> INLINE void attend(const Operands& o) {
  const Problem& p = o.problem;
  constexpr bool OF_KEYS = PASS == KEY_GRAD || PASS == VALUE_GRAD, OF_SCORES = PASS == QUERY_GRAD || PASS == KEY_GRAD;
  constexpr int RESULT_SIZE = OF_SCORES ? SIZE : VALUE_SIZE, EIGHTS = (RESULT_SIZE + 15) / 16 * 2;
  const int length = OF_KEYS ? p.keys : p.seq, other_length = OF_KEYS ? p.seq : p.keys, heads = p.kv_heads * p.group;
  const int batch = blockIdx.x / u32(p.blocks), tiles = (length + ROWS - 1) / ROWS, head = blockIdx.x % u32(p.blocks) / tiles;
  const int top = blockIdx.x % tiles * ROWS, bottom = min(top + ROWS, length);

  // A query's probe and load are q and dOut, and a key's are k and v.
  const auto probes = [&](bool of_keys, int head) {
    return of_keys ? Heads{o.ks + p.key_at(p.k_pitch, batch, 0) + head * SIZE, p.k_pitch}
                   : Heads{o.qs + p.query_at(p.q_pitch, batch, 0) + head * SIZE, p.q_pitch};
  };
  const auto outputs = [&](const T* all, int head) { return Heads{all + p.query_at(heads * VALUE_SIZE, batch, 0) + head * VALUE_SIZE, heads * VALUE_SIZE}; };
  const auto loads = [&](bool of_keys, int head) {
    return of_keys ? Heads{o.vs + p.key_at(p.v_pitch, batch, 0) + head * VALUE_SIZE, p.v_pitch} : outputs(o.d_outs, head);
  };
  const auto statistic = [&](int head, int query) { return (i64(batch) * heads + head) * p.seq + query; };
  const auto band = [&](int at) {
    return OF_KEYS ? Span{int(p.first_query(at)), int(p.end_query(at))} : Span{int(p.first_key(at)), int(p.end_key(at))};
  };

  extern __shared__ __align__(16) char memory[];
  const int* own_ids = (OF_KEYS ? p.key_segments : p.query_segments) + i64(batch) * length;
  const int* other_ids = (OF_KEYS ? p.query_segments : p.key_segments) + i64(batch) * other_length;
  Span span = {band(top).first, band(bottom - 1).end};
  if (SEGMENTED) span = within_segments(span, own_ids + top, bottom - top, other_ids, reinterpret_cast<Span*>(memory));
  const int steps_a_head = span.end > span.first ? (span.end - span.first + STEP - 1) / STEP : 0;
  const int steps = steps_a_head * (OF_KEYS ? int(p.group) : 1);
  const auto step_head = [&](int step) { return OF_KEYS ? head * int(p.group) + step / steps_a_head : head / int(p.group); };
  const auto step_first = [&](int step) { return span.first + step % steps_a_head * STEP; };

  // The streamed tile that a step needs first arrives during the step before, and the other while the first is in use.
  const Tile<STEP, SIZE> other_probes = {u32(__cvta_generic_to_shared(memory))};
  const Tile<STEP, VALUE_SIZE> other_loads = {other_probes.end()};
  const Tile<ROWS, SIZE> own_probes = {other_loads.end()};
  const Tile<ROWS, VALUE_SIZE> own_loads = {own_probes.end()};
  const auto fetch = [&](int step, bool first) {
    if (first != OF_SCORES) other_probes.fetch(probes(!OF_KEYS, step_head(step)), step_first(step), span.end);
    else other_loads.fetch(loads(!OF_KEYS, step_head(step)), step_first(step), span.end);
  };
  if (steps > 0) {
    own_probes.fetch(probes(OF_KEYS, head), top, bottom), fetch(0, true);
    if (OF_SCORES) own_loads.fetch(loads(OF_KEYS, head), top, bottom);
  }

  // Going forward, level is the greatest score so far. The sink is a first key without a value, as in attention.cu.
  struct { int position, id; Span sees; f32 level, total, delta; } rows[2];
  UNROLLED(r, 2) {
    auto& row = rows[r];
    row.position = min(top + own_row(r), bottom - 1); // Rows past the end are not stored.
    row.id = SEGMENTED ? own_ids[row.position] : 0;
    row.sees = row.id < 0 ? Span{} : band(row.position);
    if (PASS == OUTPUT) row.level = o.sinks ? max(o.sinks[head], -1e30f) : -1e30f, row.total = threadIdx.x % 4 == 0;
    if (PASS != QUERY_GRAD) continue;
    const Heads out = outputs(o.outs, head), d_out = outputs(o.d_outs, head);
    f32 dot[] = {0};
    for (int column = threadIdx.x % 4 * 8; column < VALUE_SIZE; column += 32) {
      const auto a = load<8>(out.first + row.position * out.pitch + column), b = load<8>(d_out.first + row.position * out.pitch + column);
      UNROLLED(j, 8) dot[0] += a[j] * b[j];
    }
    across<4>(dot, Add());
    row.level = o.log_sum_exp[statistic(head, row.position)], row.delta = dot[0];
    if (threadIdx.x % 4 == 0 && top + own_row(r) < bottom) o.deltas[statistic(head, row.position)] = row.delta;
  }

  f32 sums[EIGHTS][4] = {};
  for (int step = 0; step < steps; step++) {
    const int first = step_first(step), query_head = OF_KEYS ? step_head(step) : head;
    f32 weights[STEP / 8][4] = {}, d_weights[STEP / 8][4] = {};
    await_tiles();
    fetch(step, false);
    if (OF_SCORES) add_dots(d_weights, own_loads, other_loads);
    else add_dots(weights, own_probes, other_probes);
    await_tiles();
    if (step + 1 < steps) fetch(step + 1, true);
    if (OF_SCORES) add_dots(weights, own_probes, other_probes);

    UNROLLED(eight, STEP / 8) UNROLLED(c, 2) {
      const int other = first + own_column(eight, c), real = min(other, span.end - 1), id = SEGMENTED ? other_ids[real] : 0;
      const f32 level = OF_KEYS ? o.log_sum_exp[statistic(query_head, real)] : 0;
      const f32 delta = PASS == KEY_GRAD ? o.deltas[statistic(query_head, real)] : 0;
      UNROLLED(r, 2) {
        const auto& row = rows[r];
        f32& weight = weights[eight][2 * r + c];
        const bool seen = other == real && other >= row.sees.first && other < row.sees.end && id == row.id;
        const f32 score = p.score(weight), biased = p.biased(score, batch, query_head, OF_KEYS ? real : row.position, OF_KEYS ? row.position : real);
        if (PASS == OUTPUT) {
          weight = seen ? biased : -infinity<f32>();
          continue;
        }
        weight = quick_exp(biased - (OF_KEYS ? level : row.level));
        if (OF_SCORES) weight *= (d_weights[eight][2 * r + c] - (OF_KEYS ? delta : row.delta)) * p.cap_slope(score) * f32(p.scale);
        weight = seen ? weight : 0;
      }
    }
    if (PASS == OUTPUT) UNROLLED(r, 2) {
      auto& row = rows[r];
      f32 level[] = {row.level};
      UNROLLED(eight, STEP / 8) UNROLLED(c, 2) level[0] = max(level[0], weights[eight][2 * r + c]);
      across<4>(level, [](f32 a, f32 b) { return max(a, b); });
      const f32 shrink = quick_exp(row.level - level[0]);
      row.level = level[0], row.total *= shrink;
      UNROLLED(eight, EIGHTS) UNROLLED(c, 2) sums[eight][2 * r + c] *= shrink;
      UNROLLED(eight, STEP / 8) UNROLLED(c, 2) row.total += weights[eight][2 * r + c] = quick_exp(weights[eight][2 * r + c] - row.level);
    }
    if constexpr (OF_SCORES) add_weighted(sums, weights, other_probes);
    else add_weighted(sums, weights, other_loads);
  }

  UNROLLED(r, 2) {
    const auto& row = rows[r];
    f32 total[] = {PASS == OUTPUT ? row.total : 1};
    if (PASS == OUTPUT) across<4>(total, Add());
    if (top + own_row(r) >= bottom) continue;
    if (PASS == OUTPUT && threadIdx.x % 4 == 0) o.log_sum_exp[statistic(head, row.position)] = row.level + log(total[0]);
    T* result = o.results + (i64(batch) * length + row.position) * o.result_pitch + head * RESULT_SIZE;
    const f32 share = 1 / total[0];
    UNROLLED(eight, RESULT_SIZE / 8) {
      const f32 pair[] = {sums[eight][2 * r] * share, sums[eight][2 * r + 1] * share};
      store(result + own_column(eight, 0), pair);
    }
  }
}

#if !GRADIENT
KERNEL(THREADS, 2) attention(const Operands o) { await_previous_kernel(), attend<OUTPUT>(o); }
#else
KERNEL(THREADS, 2) query_grad(const Operands o) { await_previous_kernel(), attend<QUERY_GRAD>(o); }
KERNEL(THREADS, 2) key_grad(const Operands o) { await_previous_kernel(), attend<KEY_GRAD>(o); }
KERNEL(THREADS, 2) value_grad(const Operands o) { await_previous_kernel(), attend<VALUE_GRAD>(o); }
#endif
