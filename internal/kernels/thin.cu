// Both gradients of a thin product, dt = dy·b and db = dyᵀ·t, in one pass over dy. A block takes rows × COLUMNS of dy
// and leaves its share of each sum in the workspace. A second kernel adds the shares up, in a fixed order.
//
// dy goes from memory straight into the tensor cores' registers. A lane loads 8 adjacent columns, where the
// instruction expects 2 from each of 4 tiles. That only permutes the columns, so b and db are permuted to match.
//
// Parameters: those of mma.cu; Out, the type of db; RANK, a multiple of 8; COLUMNS.

constexpr int WARPS = 8, STRIPS = COLUMNS / WARPS / 32; // A strip is 32 columns.
constexpr int EIGHTS = RANK / 8, SIXTEENS = (EIGHTS + 1) / 2;
constexpr int CHUNK = EIGHTS > 2 ? 16 : 32; // rows that a warp loads at once
constexpr int AHEAD = 3;                    // chunks on their way, which takes most of the registers

struct Matrix {
  const T* elements;
  i64 pitch;

  template <int N> INLINE Pack<T, N> at(i64 row, i64 column, bool inside) const {
    return inside ? load<N>(elements + row * pitch + column) : Pack<T, N>{};
  }
};

struct Operands { Matrix dy, b, t; };

// A tile of 8 × 8 has two adjacent elements in each lane.
INLINE u32 transposed(u32 tile) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(tile));
  return tile;
}

// A Chunk is what a lane holds of every eighth row.
struct Chunk {
  Pack<T, 8> dy[CHUNK / 8][STRIPS];
  Pack<T, 2> t[CHUNK / 8][2 * SIXTEENS];
};

KERNEL(32 * WARPS, 1) thin_grad(i64 m, i64 n, i64 rows, f32* dt_shares, f32* db_shares, Operands operands) {
  await_previous_kernel();
  const Matrix dy = operands.dy, b = operands.b, t = operands.t;
  __shared__ __align__(16) f32 of_warps[2][WARPS][CHUNK * RANK];
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const i64 blocks_across = (n + COLUMNS - 1) / COLUMNS, down = blockIdx.x / blocks_across, across = blockIdx.x % blocks_across;
  const i64 left = across * COLUMNS + warp * STRIPS * 32, end = min(m, (down + 1) * rows);

  const auto fetch = [&](i64 top) {
    Chunk chunk;
    UNROLLED(i, CHUNK / 8) {
      const i64 row = top + 8 * i + group;
      UNROLLED(s, STRIPS) chunk.dy[i][s] = dy.at<8>(row, left + 32 * s + 8 * quarter, row < end && left + 32 * s + 8 * quarter < n);
      UNROLLED(e, 2 * SIXTEENS) chunk.t[i][e] = t.at<2>(row, 8 * e + 2 * quarter, row < end && e < EIGHTS);
    }
    return chunk;
  };
  Chunk ring[AHEAD];
  UNROLLED(slot, AHEAD) ring[slot] = fetch(down * rows + slot * CHUNK);

  u32 b_tiles[STRIPS][4][EIGHTS];
  UNROLLED(s, STRIPS) UNROLLED(word, 4) UNROLLED(e, EIGHTS) {
    const i64 column = left + 32 * s + group / 2 * 8 + 2 * word + group % 2;
    b_tiles[s][word][e] = transposed(b.at<2>(column, 8 * e + 2 * quarter, column < n).pairs[0]);
  }

  f32 db[STRIPS][4][SIXTEENS][4] = {}; // transposed
  int turn = 0;
  for (i64 top = down * rows; top < end;) UNROLLED(slot, AHEAD) {
    const Chunk& now = ring[slot];
    UNROLLED(half, CHUNK / 16) {
      const int i = 2 * half;
      u32 t_tiles[SIXTEENS][4];
      UNROLLED(x, SIXTEENS) UNROLLED(j, 4) t_tiles[x][j] = transposed(now.t[i + j / 2][2 * x + j % 2].pairs[0]);
      f32 dt[EIGHTS][4] = {};
      UNROLLED(s, STRIPS) {
        const auto &upper = now.dy[i][s].pairs, &lower = now.dy[i + 1][s].pairs;
        UNROLLED(pair, 2) UNROLLED(e, EIGHTS) {
          const int word = 2 * pair;
          multiply(dt[e], {upper[word], lower[word], upper[word + 1], lower[word + 1]}, b_tiles[s][word][e], b_tiles[s][word + 1][e]);
        }
        UNROLLED(word, 4) {
          const u32 low = transposed(upper[word]), high = transposed(lower[word]);
          UNROLLED(x, SIXTEENS) multiply(db[s][word][x], t_tiles[x], low, high);
        }
      }
      UNROLLED(e, EIGHTS) UNROLLED(j, 2) {
        store(&of_warps[turn][warp][(8 * (i + j) + group) * RANK + 8 * e + 2 * quarter], {dt[e][2 * j], dt[e][2 * j + 1]});
      }
    }
    ring[slot] = fetch(top + AHEAD * CHUNK);
    __syncthreads();
    for (int at = 2 * threadIdx.x; at < min(i64(CHUNK), end - top) * RANK; at += 2 * 32 * WARPS) {
      f32 sum[2] = {};
      UNROLLED(w, WARPS) UNROLLED(j, 2) sum[j] += of_warps[turn][w][at + j];
      store(dt_shares + (across * m + top) * RANK + at, sum);
    }
    top += CHUNK, turn ^= 1;
  }

  UNROLLED(s, STRIPS) UNROLLED(word, 4) UNROLLED(j, 2) UNROLLED(e, EIGHTS) {
    const i64 column = left + 32 * s + 8 * quarter + 2 * word + j;
    if (column < n) db_shares[(down * n + column) * RANK + 8 * e + group] = db[s][word][e / 2][e % 2 * 2 + j];
  }
}

template <class To> INLINE void add_shares(const f32* shares, i64 count, i64 size, i64 at, To* to) {
  f32 sum[4] = {};
#pragma unroll 8
  for (i64 i = 0; i < count; i++) {
    const Pack<f32, 4> share = load<4>(shares + i * size + at);
    UNROLLED(j, 4) sum[j] += share[j];
  }
  store(to + at, sum);
}

KERNEL(256) thin_sums(i64 m, i64 n, i64 rows, const f32* dt_shares, const f32* db_shares, T* dt, Out* db) {
  await_previous_kernel();
  const i64 at = 4 * thread_index<i64>();
  if (at < m * RANK) add_shares(dt_shares, (n + COLUMNS - 1) / COLUMNS, m * RANK, at, dt);
  else if (at < (m + n) * RANK) add_shares(db_shares, (m + rows - 1) / rows, n * RANK, at - m * RANK, db);
}
