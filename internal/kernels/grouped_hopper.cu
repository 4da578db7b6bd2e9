// The grouped products of runs.cu on the loop of matmul_loop.cu. This file says which tile has which number,
// and where its operands lie. The group after the last has the rows that are left, and gives zeros.

constexpr int STRIPE = 16;

struct Grouped {
  static constexpr bool A_ALONG_K = !OUTER, B_ALONG_K = TRANSPOSED;
  static constexpr bool PREFETCHES = false; // it measures no faster here
  static constexpr int LAST_SLICES = SLICES;

  const TensorMap &a, &b;
  const i32* ends;
  i32 m, columns, k, groups; // columns counts those of one part
  Table table;
  const f32 *a_scale, *b_scale; // of factors in 8 bits

  // A block's tiles come in rising order, so its search goes on from the run of the last one.
  i32 group = -1, from = 0, end = 0;
  u32 first_tile = 0, end_tile = 0;

  INLINE Tile tile(u32 index) {
    const u32 across = (columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
    const auto height = [&] { return OUTER ? m : end - from; };
    const auto down = [&] { return u32(height() + TILE_ROWS - 1) / TILE_ROWS; };
    while (index >= end_tile) {
      if (group == (OUTER ? groups - 1 : groups)) return no_more_tiles();
      const i32 rows = OUTER ? k : m;
      group++;
      from = end;
      end = group < groups ? min(max(ends[group], from), rows) : rows;
      first_tile = end_tile;
      end_tile += down() * across;
    }
    const Place place = place_in_stripes(index - first_tile, {down(), across}, STRIPE);
    const i32 row = place.down * TILE_ROWS, column = place.across * TILE_COLUMNS;
    const i32 rows = min(height() - row, TILE_ROWS);
    if (OUTER) return {row, rows, column, group, from, end - from};
    return {from + row, rows, column, group, group < groups ? 0 : k, group < groups ? k : 0};
  }

  INLINE f32 scale() const { return *a_scale * *b_scale; }

  INLINE i64 result_row(const Tile& tile, i64 row) const { return OUTER ? (tile.row + row) * groups + tile.group : tile.row + row; }

  // The last step of an outer product must not take in the next run's rows. So its operands are mapped as
  // overlapping matrices of STEP lines, one from each row on, and a short step starts so many lines above
  // its matrix, where TMA reads zeros.
  static INLINE i32 blank_lines(const Tile& tile, i32 step) { return max((step + 1) * STEP - tile.depth, 0); }

  INLINE Corner a_corner(const Tile& tile, i32 step, int panel) const {
    const i32 row = tile.row + panel * PANEL_LINES, at = tile.first + step * STEP;
    return OUTER ? Corner{a, row, -blank_lines(tile, step), at} : Corner{a, at, row, 0};
  }

  INLINE Corner b_corner(const Tile& tile, i32 step, int panel) const {
    const i32 column = panel_column(tile, panel, columns), at = tile.first + step * STEP;
    if (OUTER) return {b, column, -blank_lines(tile, step), at};
    return TRANSPOSED ? Corner{b, at, column, tile.group} : Corner{b, column, at, tile.group};
  }
};

struct Factors { TensorMap a, b; };

KERNEL(THREADS, 1) grouped(const i32* ends, i32 m, i32 columns, i32 k, i32 groups, const i32* indices, u32 table_rows,
                           EPILOGUE_PARAMETERS const T* table, const f32* a_scale, const f32* b_scale,
                           u32* claimed, u32 retiring, u32 yielding, const __grid_constant__ Factors factors) {
  run_matmul(Grouped{factors.a, factors.b, ends, m, columns, k, groups, {table, indices, table_rows, u32(k)}, a_scale, b_scale},
             Epilogue{EPILOGUE_ARGUMENTS}, claimed, {retiring, yielding});
}
