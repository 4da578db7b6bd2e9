// A product of two matrices on the loop of matmul_loop.cu. This file says which tile has which number, and where
// its operands lie. A sum of several products is one deeper product, whose steps go from one pair of factors to the next.
//
// Parameters: those of matmul_loop.cu; A_BY_ROWS and B_BY_COLUMNS, if k is that factor's contiguous dimension;
// PAIRS of factors; MAX_PAIRS; FILLED_SLICES of the last step; STRIPE, as place_in_stripes takes it.

struct Factors {
  i64 ends[MAX_PAIRS]; // the step before which each pair ends; TMA fills a pair's last step with zeros
  struct { TensorMap a, b; } pairs[PAIRS];
};
static_assert(sizeof(Factors) == 8 * MAX_PAIRS + 2 * PAIRS * sizeof(TensorMap), "the launch leaves no padding");

struct Depth { i32 pair, element; };

struct Dense {
  static constexpr bool A_ALONG_K = A_BY_ROWS, B_ALONG_K = B_BY_COLUMNS, PREFETCHES = true;
  static constexpr int LAST_SLICES = FILLED_SLICES;

  const Factors& factors;
  i32 m, columns; // columns counts those of one part

  // Every other wave along a stripe goes through k backwards, so it starts on the part of a that is still in the L2 cache.
  // The last step, which may be short, stays last.
  INLINE Depth depth_of(const Tile& tile, i32 step) const {
    constexpr int WAVE_TILES = 64, WAVE_COLUMNS = WAVE_TILES / STRIPE * TILE_COLUMNS;
    if (tile.column / WAVE_COLUMNS % 2 && step < tile.steps() - 1) step = tile.steps() - 2 - step;
    Depth at = {0, step * STEP};
    UNROLLED(i, PAIRS - 1) {
      if (step >= i32(factors.ends[i])) at = {i + 1, (step - i32(factors.ends[i])) * STEP};
    }
    return at;
  }

  INLINE Tile tile(u32 index) const {
    const Place extent = {u32(m - 1) / (CLUSTER * TILE_ROWS) + 1, u32(columns - 1) / TILE_COLUMNS + 1};
    if (index >= extent.down * extent.across) return no_more_tiles();
    const Place place = place_in_stripes(index, extent, STRIPE);
    const i32 row = (place.down * CLUSTER + blockIdx.x % CLUSTER) * TILE_ROWS;
    return {row, min(m - row, TILE_ROWS), i32(place.across * TILE_COLUMNS), 0, 0, i32(factors.ends[PAIRS - 1]) * STEP};
  }

  INLINE i64 result_row(const Tile& tile, i64 row) const { return tile.row + row; }

  INLINE Corner a_corner(const Tile& tile, i32 step, int panel) const {
    const i32 row = tile.row + panel * PANEL_LINES;
    const auto [pair, k] = depth_of(tile, step);
    const TensorMap& a = factors.pairs[pair].a;
    return A_ALONG_K ? Corner{a, k, row, 0} : Corner{a, row, k, 0};
  }

  INLINE Corner b_corner(const Tile& tile, i32 step, int panel) const {
    const i32 column = panel_column(tile, panel, columns);
    const auto [pair, k] = depth_of(tile, step);
    const TensorMap& b = factors.pairs[pair].b;
    return B_ALONG_K ? Corner{b, k, column, 0} : Corner{b, column, k, 0};
  }
};
