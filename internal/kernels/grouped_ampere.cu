// The grouped products of runs.cu on the tensor cores of any GPU since Ampere.
//
// Parameters: those of runs.cu, and TILE, the edge of a tile. Tiles are taken in stripes of STRIPE rows,
// so that the L2 cache serves both operands. Factors in 8 bits are contiguous along k, and a pair
// of their elements moves as one of 16 bits does.

constexpr int DEPTH = 64, STAGES = 3, TILE_BYTES = TILE * DEPTH * 2;

// A Factor is TILE rows of an operand, which is contiguous along k if ALONG_K and else along the rows.
// In shared memory it keeps that order, in chunks of 16 bytes swizzled so that no two of eight lines
// share a bank. If PICKS, indices picks its lines. If it has several parts, they take turns at eight rows each.
template <bool ALONG_K, bool PICKS, int OWN_PARTS> struct Factor {
  static constexpr int CHUNKS = (ALONG_K ? DEPTH : TILE) / 8;
  const u16* from;
  i64 pitch;
  i32 rows, depth; // that exist from there on
  i64 part_rows;
  const i32* indices;
  u32 table_rows;

  static INLINE u32 place(int line, int chunk) { return (line * CHUNKS + (chunk ^ line % 8)) * 16; }

  // fetch starts copying a tile, with zeros for what lies outside.
  INLINE void fetch(u32 tile, i32 k) const {
    UNROLLED(i, TILE_BYTES / 16 / 256) {
      const int line = i * (256 / CHUNKS) + threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
      const i32 in_tile = ALONG_K ? line : chunk * 8, at = k + (ALONG_K ? chunk * 8 : line);
      const i32 in_part = in_tile / (8 * OWN_PARTS) * 8 + in_tile % 8;
      const i64 row = in_tile / 8 % OWN_PARTS * part_rows + in_part;
      i64 source_line = ALONG_K ? row : at;
      bool inside = in_part < rows && at < depth;
      if (PICKS && inside) source_line = u32(indices[source_line]), inside = source_line < table_rows;
      const u16* source = inside ? from + source_line * pitch + (ALONG_K ? at : row) : from;
      copy_chunk(tile + place(line, chunk), source, inside);
    }
  }

  // fragment reads 16 rows by 16 of k as four 8 × 8 matrices, with the rows varying first.
  static INLINE void fragment(u32 (&r)[4], u32 tile, int row, int k) {
    const int lane = threadIdx.x % 32;
    row += lane / 8 % 2 * 8, k += lane / 16 * 8;
    load_fragments<!ALONG_K>(r, tile + (ALONG_K ? place(row + lane % 8, k / 8) : place(k + lane % 8, row / 8)));
  }
};

// Eight warps, two by four, each hold 64 × 32 of the tile.
KERNEL(256, 2) grouped(const i32* ends, i64 m, i64 n, i64 k, i64 groups, const i32* indices, u32 table_rows,
                       EPILOGUE_PARAMETERS const u16* as, const u16* bs, const f32* a_scale, const f32* b_scale, u32 tiles_m) {
  await_previous_kernel();
  if (is_float8<T>) k /= 2;
  extern __shared__ __align__(128) char stages[];
  const u32 tiles_n = (PARTS * n + TILE - 1) / TILE, tile = blockIdx.x % (tiles_m * tiles_n);
  const i64 column = tile % (STRIPE * tiles_n) / STRIPE * (TILE / PARTS);
  i32 row = (tile / (STRIPE * tiles_n) * STRIPE + tile % STRIPE) * TILE;
  Factor<!OUTER, GATHERED, 1> a;
  Factor<TRANSPOSED, false, PARTS> b;
  Run run;
  if (OUTER) {
    run = find_run(ends, groups, k, [&](Run run) { return run.group == blockIdx.x / (tiles_m * tiles_n); });
    a = {as + run.from * m + row, m, i32(m - row), run.end - run.from};
    b = {bs + run.from * n + column, n, i32(n - column), a.depth};
  } else {
    run = find_run(ends, groups, m, [&](Run run) {
      const i32 spanned = (run.end - run.from + TILE - 1) / TILE * TILE;
      if (row < spanned || run.group == groups) return true;
      row -= spanned;
      return false;
    });
    row += run.from;
    a = {as + (GATHERED ? 0 : row * k), k, run.end - row, run.group < groups ? i32(k) : 0, 0, indices + row, table_rows};
    if (TRANSPOSED) b = {bs + (column * groups + run.group) * k, groups * k, i32(n - column), a.depth, n};
    else b = {bs + run.group * PARTS * n + column, groups * PARTS * n, i32(n - column), a.depth, n};
  }
  if (a.rows <= 0) return;

  const u32 shared = __cvta_generic_to_shared(stages);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, top = warp % 2 * 64, left = warp / 2 * 32;
  const auto fetch = [&](int stage, i32 at) {
    if (at < a.depth) a.fetch(shared + 2 * stage * TILE_BYTES, at), b.fetch(shared + (2 * stage + 1) * TILE_BYTES, at);
    end_group_of_copies();
  };
  f32 sums[4][4][4] = {};
  UNROLLED(stage, STAGES - 1) fetch(stage, stage * DEPTH);
  for (i32 at = 0, stage = 0; at < a.depth; at += DEPTH, stage = (stage + 1) % STAGES) {
    await_copies<STAGES - 2>();
    __syncthreads();
    fetch((stage + STAGES - 1) % STAGES, at + (STAGES - 1) * DEPTH);
    UNROLLED(step, DEPTH / 16) {
      u32 rows[4], columns[2][4];
      UNROLLED(j, 2) b.fragment(columns[j], shared + (2 * stage + 1) * TILE_BYTES, left + 16 * j, 16 * step);
      UNROLLED(i, 4) {
        a.fragment(rows, shared + 2 * stage * TILE_BYTES, top + 16 * i, 16 * step);
        UNROLLED(j, 4) multiply(sums[i][j], rows, columns[j / 2][j % 2], columns[j / 2][j % 2 + 2]);
      }
    }
  }
  const f32 scale = is_float8<T> ? *a_scale * *b_scale : 1;
  const Epilogue epilogue{EPILOGUE_ARGUMENTS};
  UNROLLED(i, 8) UNROLLED(j, 4 / PARTS) {
    const int r = top + 8 * i + lane / 4, c = left / PARTS + 8 * j + lane % 4 * 2;
    Pack<Sum, 2> pairs[PARTS];
    UNROLLED(part, PARTS) {
      const f32* four = sums[i / 2][j * PARTS + part];
      const f32 pair[] = {four[i % 2 * 2] * scale, four[i % 2 * 2 + 1] * scale};
      pairs[part].fill(pair);
    }
    const i64 result_row = OUTER ? (row + r) * groups + run.group : row + r;
    if (r < a.rows && c < b.rows) epilogue.apply(result_row, column + c, pairs);
  }
}
