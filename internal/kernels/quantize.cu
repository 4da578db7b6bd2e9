// Finds the scale of a region's results, or rounds them to 8 bits. Both kernels compute the region, so its results
// never pass through memory in 16 bits. A block takes a tile of 128 by 128 from one of GROUPS matrices. A thread
// takes 4 rows of 8 columns at a time, which it can transpose in registers into words of 4 bytes.
//
// Parameters: ROWS, GROUPS and COLUMNS, the region's shape; TILES_DOWN and TILES_ACROSS, which cover the padding too;
// RESULTS, of which TRANSPOSED are transposed. The generated kernel passes fetch, which loads the operands of 8
// columns, and compute, which makes their results.

constexpr int TILE = 128, RUN = 8, BAND = 4, LANES_ACROSS = TILE / RUN, BANDS_AT_ONCE = 256 / LANES_ACROSS;
constexpr int PASSES = TILE / BAND / BANDS_AT_ONCE;
constexpr bool WHOLE_TILES = ROWS == TILES_DOWN * TILE && COLUMNS == TILES_ACROSS * TILE;

struct Place {
  i64 row, group, column;
  INLINE bool holds(int j) const { return WHOLE_TILES || row < ROWS && column + j < COLUMNS; }
};

INLINE Place tile_at(u32 index) {
  return {i64(index / TILES_ACROSS % TILES_DOWN) * TILE, index / TILES_ACROSS / TILES_DOWN, i64(index % TILES_ACROSS) * TILE};
}

// load_run gives zeros outside the operand. ALIGNED means that a whole run is one access.
template <i64 ROW, i64 GROUP, i64 COLUMN, bool ALIGNED, class T> INLINE Pack<T, RUN> load_run(const T* from, Place at) {
  from += at.row * ROW + at.group * GROUP + at.column * COLUMN;
  if (ALIGNED && at.holds(RUN - 1)) return load<RUN>(from);
  alignas(16) T items[RUN] = {};
  UNROLLED(j, RUN) if (at.holds(j)) items[j] = from[j * COLUMN];
  return load<RUN>(items);
}

// each_run calls use(the band's number in the tile, a row in the band, its place, the results there) for this thread's share.
template <class Fetch, class Compute, class Use> INLINE void each_run(Place tile, Fetch fetch, Compute compute, Use use) {
  using Loaded = decltype(fetch(tile));
  constexpr int AHEAD = sizeof(Loaded) <= 16 ? PASSES * BAND : BAND;
  const auto band = [](int i) { return i / BAND * BANDS_AT_ONCE + int(threadIdx.x / LANES_ACROSS); };
  const auto place = [&](int i) {
    return Place{tile.row + band(i) * BAND + i % BAND, tile.group, tile.column + threadIdx.x % LANES_ACROSS * RUN};
  };
#pragma unroll 1
  for (int first = 0; first < PASSES * BAND; first += AHEAD) {
    Loaded loaded[AHEAD];
    UNROLLED(i, AHEAD) loaded[i] = fetch(place(first + i));
    UNROLLED(i, AHEAD) {
      const Place at = place(first + i);
      f32 results[RESULTS][RUN];
      compute(loaded[i], results);
      UNROLLED(r, RESULTS) UNROLLED(j, RUN) if (!at.holds(j)) results[r][j] = 0;
      use(band(first + i), i % BAND, at, results);
    }
  }
}

// The tiles go backwards. The kernel before has left the operands' end in the cache, and this one leaves their start there.
template <class T, class Fetch, class Compute> INLINE void find_scale_of_tile(f32* scale, Fetch fetch, Compute compute) {
  ScaleSearch<T> search(scale);
  each_run(tile_at(gridDim.x - 1 - blockIdx.x), fetch, compute, [&](int, int, Place, const f32 (&results)[RESULTS][RUN]) {
    UNROLLED(r, RESULTS) search.see(results[r]);
  });
  search.template finish<256>();
}

// A Result is stored in lines of LENGTH bytes. SLOT is its place among the transposed results, or -1.
template <class T, int INDEX, int SLOT, i64 LINE, i64 GROUP, i64 LENGTH, bool ALIGNED> struct Result {
  T* to;
  Pack<T, RUN> band[BAND];

  template <class Bytes> INLINE void put(i64 line, i64 group, i64 at, Bytes bytes) const {
    T* own = to + (line * LINE + group * GROUP + at);
    if (ALIGNED && (WHOLE_TILES || at + i64(sizeof bytes) <= LENGTH)) {
      *reinterpret_cast<Bytes*>(own) = bytes;
    } else {
      UNROLLED(j, int(sizeof bytes)) if (at + j < LENGTH) own[j] = {(unsigned char)(bytes.words[j / 4] >> j % 4 * 8)};
    }
  }

  // The words of a staged line are permuted in fours, so that the lanes of a warp write to different banks.
  static INLINE int staged_at(int line, int word) { return (SLOT * TILE + line) * (TILE / 4) + (word ^ line / RUN % 8 * 4); }

  INLINE void take(int number, int row, Place at, const f32 (&results)[RESULTS][RUN], u32* staged) {
    band[row].fill(results[INDEX]);
    if constexpr (SLOT < 0) {
      if (WHOLE_TILES || at.row < ROWS) put(at.row, at.group, at.column, band[row]);
    } else if (row == BAND - 1) {
      UNROLLED(j, RUN) {
        const u32 pairs = j % 4 < 2 ? 0x5140 : 0x7362;
        const u32 upper = __byte_perm(band[0].words[j / 4], band[1].words[j / 4], pairs);
        const u32 lower = __byte_perm(band[2].words[j / 4], band[3].words[j / 4], pairs);
        staged[staged_at(threadIdx.x % LANES_ACROSS * RUN + j, number)] = __byte_perm(upper, lower, j % 2 ? 0x7632 : 0x5410);
      }
    }
  }

  INLINE void flush(Place tile, const u32* staged) const {
    if constexpr (SLOT >= 0) {
      UNROLLED(i, TILE * TILE / 16 / 256) {
        const int line = i * 32 + threadIdx.x / 8, chunk = threadIdx.x % 8;
        const auto bytes = *reinterpret_cast<const Pack<T, 16>*>(staged + staged_at(line, 4 * chunk));
        if (WHOLE_TILES || tile.column + line < COLUMNS) put(tile.column + line, tile.group, tile.row + 16 * chunk, bytes);
      }
    }
  }
};

template <class Fetch, class Compute, class... Results> INLINE void quantize_tile(Fetch fetch, Compute compute, Results... out) {
  __shared__ __align__(16) u32 staged[TRANSPOSED ? TRANSPOSED * TILE * TILE / 4 : 1];
  const Place tile = tile_at(blockIdx.x);
  each_run(tile, fetch, compute, [&](int number, int row, Place at, const f32 (&results)[RESULTS][RUN]) {
    (out.take(number, row, at, results, staged), ...);
  });
  if (TRANSPOSED) __syncthreads();
  (out.flush(tile, staged), ...);
}
