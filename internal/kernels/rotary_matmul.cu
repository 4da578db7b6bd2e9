// A projection whose epilogue applies the rotary position embedding, and stores queries, keys and values apart.
// A tile holds whole heads, and a thread turns a pack from each half of one.
//
// Parameters: those of dense_problem.cu; HALF of a head's size; MAX_RESULTS.

constexpr int V = FINISHED_PACK;

struct Turns {
  i32 seq, turned; // columns
  const f32 *cosines, *sines;
  struct {
    T* elements;
    i32 width;
  } results[MAX_RESULTS];

  // place gives a column's first element, and the distance to its next.
  INLINE T* place(i32 column, i32& pitch) const {
    T* found = nullptr;
    pitch = 0;
    UNROLLED(i, MAX_RESULTS) {
      if (u32(column) < results[i].width) found = results[i].elements + column, pitch = results[i].width;
      column -= results[i].width;
    }
    return found;
  }
};

INLINE void finish_tile(Shared& shared, const Dense&, const Turns& out, const Tile& tile, Cursor<1>& staged) {
  constexpr int LANES = TILE_COLUMNS / 2 / V, AT_ONCE = FINISHERS / LANES, BATCH = 4;
  static_assert(ROUNDS == 1 && TILE_COLUMNS % (2 * HALF) == 0 && HALF % V == 0);
  const int own = finisher_index() % LANES * V, pair = own % HALF, in_tile = own / HALF * 2 * HALF + pair;
  const bool turns = tile.column + in_tile < out.turned;
  i32 pitches[2];
  T* const to[] = {out.place(tile.column + in_tile, pitches[0]), out.place(tile.column + in_tile + HALF, pitches[1])};
  staged.await_filled();
#pragma unroll 1
  for (i32 first = finisher_index() / LANES * BATCH; first < tile.rows; first += AT_ONCE * BATCH) {
    Pack<f32, V> cosines[BATCH], sines[BATCH];
    UNROLLED(i, BATCH) {
      const i64 angle = i64(u32(tile.row + first + i) % out.seq) * HALF + pair;
      cosines[i] = load_if<V, false>(turns, out.cosines + angle), sines[i] = load_if<V, false>(turns, out.sines + angle);
    }
    UNROLLED(i, BATCH) {
      Pack<T, V> halves[2];
      UNROLLED(h, 2) halves[h] = load<V>(reinterpret_cast<T*>(shared.staged_at(first + i, in_tile + h * HALF)));
      f32 low[V], high[V];
      UNROLLED(j, V) {
        low[j] = halves[0][j] * cosines[i][j] - halves[1][j] * sines[i][j];
        high[j] = halves[1][j] * cosines[i][j] + halves[0][j] * sines[i][j];
      }
      if (turns) halves[0].fill(low), halves[1].fill(high);
      UNROLLED(h, 2) store_if(to[h] && first + i < tile.rows, to[h] + i64(tile.row + first + i) * pitches[h], halves[h]);
    }
  }
  staged.release();
}

KERNEL(THREADS, 1) __cluster_dims__(CLUSTER) rotary_matmul(i32 m, i32 columns, i32 seq, i32 turned, const f32* cosines, const f32* sines,
                                                           T* q, i32 q_width, T* k, i32 k_width, T* v, i32 v_width,
                                                           u32* claimed, u32 retiring, u32 yielding, const __grid_constant__ Factors factors) {
  run_matmul(Dense{factors, m, columns}, Turns{seq, turned, cosines, sines, {{q, q_width}, {k, k_width}, {v, v_width}}}, claimed, {retiring, yielding});
}
