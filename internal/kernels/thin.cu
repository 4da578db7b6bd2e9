// Both gradients of a thin product, dt = dy·b and db = dyᵀ·t, in one pass over dy. A block takes rows × COLUMNS of dy
// and leaves its share of each sum in the workspace. A second kernel adds the shares up, in a fixed order.
//
// Parameters: those of mma.cu; Out, the type of db; RANK, a multiple of 8; COLUMNS; CHUNK, the rows in each of so many STAGES;
// SHARED_BYTES.

constexpr int WARPS = 8, STRIPS = COLUMNS / WARPS / 16; // A strip is 16 columns.
constexpr int EIGHTS = RANK / 8, SIXTEENS = (EIGHTS + 1) / 2;

struct Matrix {
  const T* elements;
  i64 pitch;

  INLINE const T* at(i64 row, i64 column) const { return elements + row * pitch + column; }
};

struct Operands { Matrix dy, b, t; };

// The lines are padded, so that eight of them start in different banks.
struct Shared {
  struct { T dy[CHUNK][COLUMNS + 8], t[CHUNK][16 * SIXTEENS + 8]; } stages[STAGES];
  f32 dt_of_warps[2][WARPS][CHUNK * RANK];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && CHUNK == 16);

INLINE u32 address_of(const T& shared) { return __cvta_generic_to_shared(&shared); }

KERNEL(32 * WARPS, 1) thin_grad(i64 m, i64 n, i64 rows, f32* dt_shares, f32* db_shares, Operands operands) {
  await_previous_kernel();
  extern __shared__ __align__(16) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = lane / 4, quarter = lane % 4, own = warp * STRIPS * 16;
  const u32 blocks_across = (n + COLUMNS - 1) / COLUMNS;
  const i64 down = blockIdx.x / blocks_across, across = blockIdx.x % blocks_across;
  const i64 left = across * COLUMNS, first = down * rows;
  const i32 own_rows = min(m - first, rows);

  // With so few warps every instruction's latency counts, so the loop only steps its pointers.
  constexpr int IN_LINE = COLUMNS / 8, LINES = 32 * WARPS / IN_LINE;
  const int dy_line = threadIdx.x / IN_LINE, dy_column = threadIdx.x % IN_LINE * 8, t_line = threadIdx.x / EIGHTS, t_column = threadIdx.x % EIGHTS * 8;
  const T *dy_from = operands.dy.at(first + dy_line, left + dy_column), *t_from = operands.t.at(first + t_line, t_column);
  const i32 dy_rows = left + dy_column < n ? own_rows - dy_line : 0;
  const auto fetch = [&](int stage, i32 top) {
    UNROLLED(i, CHUNK / LINES) {
      copy_chunk(address_of(shared.stages[stage].dy[i * LINES + dy_line][dy_column]), dy_from, top + i * LINES < dy_rows);
      dy_from += LINES * operands.dy.pitch;
    }
    if (t_line < CHUNK) copy_chunk(address_of(shared.stages[stage].t[t_line][t_column]), t_from, top + t_line < own_rows);
    t_from += CHUNK * operands.t.pitch;
    end_group_of_copies();
  };
  dt_shares += (across * m + first) * RANK;
  const auto store_dt = [&](int turn, i32 top) {
    UNROLLED(i, SIXTEENS) {
      const int at = i * 32 * WARPS + threadIdx.x;
      f32 sum = 0;
      UNROLLED(w, WARPS) sum += shared.dt_of_warps[turn][w][at % (CHUNK * RANK)];
      if (top >= 0 && at < min(CHUNK, own_rows - top) * RANK) dt_shares[i64(top) * RANK + at] = sum;
    }
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; stage++) fetch(stage, stage * CHUNK);

  u32 b[2 * STRIPS][EIGHTS];
  UNROLLED(i, 2 * STRIPS) UNROLLED(e, EIGHTS) {
    const i64 column = left + own + 8 * i + group;
    b[i][e] = column < n ? load<2>(operands.b.at(column, 8 * e + 2 * quarter)).pairs[0] : 0;
  }
  UNROLLED(i, 2 * STRIPS) UNROLLED(e, EIGHTS) asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(b[i][e]));

  f32 db[STRIPS][EIGHTS][4] = {};
  u32 turn = 0, stage = 0;
  i32 top = 0;
#pragma unroll 1
  for (; top < own_rows; top += CHUNK, turn ^= 1, stage = (stage + 1) % STAGES) {
    await_copies<STAGES - 2>();
    __syncthreads();
    fetch((stage + STAGES - 1) % STAGES, top + (STAGES - 1) * CHUNK);
    u32 t[SIXTEENS][4];
    UNROLLED(x, SIXTEENS) load_fragments<true>(t[x], address_of(shared.stages[stage].t[lane % 16][16 * x + lane / 16 * 8]));
    f32 dt[EIGHTS][4] = {};
    UNROLLED(s, STRIPS) {
      const auto& lines = shared.stages[stage].dy;
      u32 dy[4], flipped[4];
      load_fragments<false>(dy, address_of(lines[lane % 16][own + 16 * s + lane / 16 * 8]));
      load_fragments<true>(flipped, address_of(lines[lane / 16 * 8 + lane % 8][own + 16 * s + lane / 8 % 2 * 8]));
      UNROLLED(e, EIGHTS) {
        multiply(dt[e], dy, b[2 * s][e], b[2 * s + 1][e]);
        multiply(db[s][e], flipped, t[e / 2][e % 2 * 2], t[e / 2][e % 2 * 2 + 1]);
      }
    }
    store_dt(turn ^ 1, top - CHUNK);
    UNROLLED(e, EIGHTS) UNROLLED(j, 2) {
      store(&shared.dt_of_warps[turn][warp][(8 * j + group) * RANK + 8 * e + 2 * quarter], {dt[e][2 * j], dt[e][2 * j + 1]});
    }
  }
  UNROLLED(s, STRIPS) UNROLLED(j, 2) UNROLLED(e, EIGHTS) {
    const i64 column = left + own + 16 * s + 8 * j + group;
    if (column < n) store(db_shares + (down * n + column) * RANK + 8 * e + 2 * quarter, {db[s][e][2 * j], db[s][e][2 * j + 1]});
  }
  __syncthreads();
  store_dt(turn ^ 1, top - CHUNK);
}

template <class To> INLINE void add_shares(const f32* shares, i64 count, i64 size, i64 at, To* to) {
  constexpr int AT_ONCE = 16; // The threads are few, so each keeps many loads in flight.
  f32 sum[4] = {};
  for (i64 first = 0; first < count; first += AT_ONCE) {
    Pack<f32, 4> loaded[AT_ONCE] = {};
    UNROLLED(i, AT_ONCE) if (first + i < count) loaded[i] = load<4>(shares + (first + i) * size + at);
    UNROLLED(i, AT_ONCE) UNROLLED(j, 4) sum[j] += loaded[i][j];
  }
  store(to + at, sum);
}

KERNEL(256, 2) thin_sums(i64 m, i64 n, i64 rows, const f32* dt_shares, const f32* db_shares, T* dt, Out* db) {
  await_previous_kernel();
  const i64 at = 4 * thread_index<i64>();
  if (at < m * RANK) add_shares(dt_shares, (n + COLUMNS - 1) / COLUMNS, m * RANK, at, dt);
  else if (at < (m + n) * RANK) add_shares(db_shares, (m + rows - 1) / rows, n * RANK, at - m * RANK, db);
}
