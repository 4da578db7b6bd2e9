// A product of two matrices on the loop of matmul_loop.cu. This file says which tile has which number, and where
// its operands lie.
//
// Parameters: those of matmul_loop.cu; A_BY_ROWS and B_BY_COLUMNS, if k is that factor's contiguous dimension.

constexpr int STRIPE = 8; // so a wave of clusters covers about a square

struct Dense {
  static constexpr bool A_ALONG_K = A_BY_ROWS, B_ALONG_K = B_BY_COLUMNS;

  const TensorMap &a, &b;
  i32 m, columns, k; // columns counts those of one part

  INLINE Tile tile(u32 index) const {
    const Place extent = {u32(m - 1) / (CLUSTER * TILE_ROWS) + 1, u32(columns - 1) / TILE_COLUMNS + 1};
    if (index >= extent.down * extent.across) return no_more_tiles();
    const Place place = place_in_stripes(index, extent, STRIPE);
    const i32 row = (place.down * CLUSTER + blockIdx.x % CLUSTER) * TILE_ROWS;
    return {row, min(m - row, TILE_ROWS), i32(place.across * TILE_COLUMNS), 0, 0, k};
  }

  INLINE i64 result_row(const Tile& tile, i64 row) const { return tile.row + row; }

  INLINE Corner a_corner(const Tile& tile, i32 step, int panel) const {
    const i32 row = tile.row + panel * PANEL_LINES;
    return A_ALONG_K ? Corner{a, step * STEP, row, 0} : Corner{a, row, step * STEP, 0};
  }

  INLINE Corner b_corner(const Tile& tile, i32 step, int panel) const {
    const i32 column = panel_column(tile, panel, columns);
    return B_ALONG_K ? Corner{b, step * STEP, column, 0} : Corner{b, column, step * STEP, 0};
  }
};

struct Factors { TensorMap a, b; };

KERNEL(THREADS, 1) __cluster_dims__(CLUSTER) dense(i32 m, i32 columns, i32 k, EPILOGUE_PARAMETERS u32* claimed, u32 retiring, u32 yielding,
                                                   const __grid_constant__ Factors factors) {
  await_previous_kernel();
  run_matmul(Dense{factors.a, factors.b, m, columns, k}, Epilogue{EPILOGUE_ARGUMENTS}, claimed, {retiring, yielding});
}
