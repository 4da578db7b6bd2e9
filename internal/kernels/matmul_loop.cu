// Our matmul main loop for Hopper. It fuses a product with the gather before it and the elementwise work
// after it, so that neither makes its own pass over memory, and it takes its tiles from a schedule that is
// worked out on the device, which lets their sizes depend on data. cuBLASLt can do none of the three.
//
// One block stays on each multiprocessor and works through tiles of 128 × 256. Its warps have different
// roles, which meet only at rings of buffers in shared memory:
//
//   loader, gatherers ── stages of a and b ──▶ two multipliers ── staged sums ──▶ finisher ──▶ memory
//
// The loader claims tiles from a counter, so a block that starts late, behind a collective, just takes
// fewer. Each multiplier is a warpgroup that holds 64 rows of sums in registers. It leaves them in shared
// memory and starts on the next tile, while the finisher runs the epilogue. So the tensor cores seldom wait
// for an epilogue, and the epilogue sees plain packs of adjacent elements, as any elementwise kernel does.
// The blocks of a cluster take tiles that lie one above the other, and each loads a share of b for them all.
// Operands are counted in lines of 128 bytes throughout, so a narrower T only makes a stage deeper.
//
// Parameters: T and B, the types of a and b; Sum, the type to which sums are rounded for the epilogue; PARTS, into
// which the product's columns are cut so that the epilogue sees an element of each at once, as SwiGLU must;
// GATHERED, if indices pick the rows of a; CLUSTER blocks; SHARED_BYTES; SHIFT_STEPS.
// The kernel supplies a Problem, as in dense_problem.cu and grouped_hopper.cu, and an Epilogue, as epilogue.go writes them.

constexpr int MULTIPLIERS = 2, B_PANELS = 4, STAGE_PANELS = MULTIPLIERS + B_PANELS;
constexpr int TILE_ROWS = MULTIPLIERS * PANEL_LINES, TILE_COLUMNS = B_PANELS * PANEL_LINES / PARTS;
constexpr int STEP = LINE_BYTES / sizeof(T); // how much of k a stage holds
// The sums leave registers for three warpgroups, so the other roles share the first.
constexpr int THREADS = (1 + MULTIPLIERS) * WARPGROUP, WARPS = WARPGROUP / 32;
// One warp alone cannot gather as fast as the tensor cores multiply.
constexpr int GATHERING_WARPS = GATHERED ? 2 : 0, FINISHERS = 32 * (WARPS - 1 - GATHERING_WARPS);

// Sums that are too wide for the staging buffer pass through it in several rounds.
constexpr int STAGED_BYTES = 512; // of a row
constexpr int STAGED_COLUMNS = STAGED_BYTES / sizeof(Sum), ROUNDS = B_PANELS * PANEL_LINES / STAGED_COLUMNS;

// A Tile is so many rows from row on, of one group's product, summed over depth elements of k from first on.
// It has no rows if only the rest of its cluster has work.
struct Tile {
  i32 row, rows, column, group, first, depth;

  // Where there is nothing to sum, one step multiplies zeros.
  INLINE i32 steps() const { return max((depth + STEP - 1) / STEP, 1); }
  INLINE bool needs(int multiplier) const { return multiplier * PANEL_LINES < rows; }
  INLINE bool ends_work() const { return depth < 0; }
};

INLINE Tile no_more_tiles() { return {0, 0, 0, 0, 0, -1}; }

// Tiles are numbered down stripes of so many, so that those that run at once share operands in the L2 cache.
struct Place { u32 down, across; };

INLINE Place place_in_stripes(u32 index, Place extent, u32 stripe) {
  const u32 top = index / (stripe * extent.across) * stripe, within = index % (stripe * extent.across);
  const u32 tall = min(extent.down - top, stripe);
  return {top + within % tall, within / tall};
}

// panel_column is where a panel of b starts in a product whose parts have so many columns. The parts alternate.
INLINE i32 panel_column(const Tile& tile, int panel, i32 columns) {
  return panel % PARTS * columns + tile.column + panel / PARTS * PANEL_LINES;
}

// A fourth stage fits beside half the staging buffer, and measures no faster.
constexpr int STAGES = 3, QUEUED_TILES = 4;
// The stages keep a cluster's blocks within STAGES + 1 tiles of each other, so these need no guard against overwriting.
constexpr int QUEUED_CLAIMS = 2 * STAGES + 2;

struct Shared {
  char stages[STAGES][STAGE_PANELS][PANEL_BYTES];
  char staged[TILE_ROWS][STAGED_BYTES];
  f32 totals[FINISHERS * 16 / sizeof(Sum)];
  Tile tiles[QUEUED_TILES];
  u32 claims[QUEUED_CLAIMS];
  Ring<STAGES> stage_ring;
  Ring<1> staged_ring;
  Ring<QUEUED_TILES> tile_ring;
  Ring<QUEUED_CLAIMS> claim_ring;

  INLINE u32 panel(u32 stage, int index) const { return shared_address(stages[stage][index]); }

  // The swizzle spreads the rows that a warp writes at once over all the banks.
  INLINE char* staged_at(u32 row, u32 column) {
    constexpr u32 SIZE = sizeof(Sum);
    return &staged[row][column * SIZE ^ row * (SIZE / 2) % 8 * 16];
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE Tile take_tile(Shared& shared, Cursor<QUEUED_TILES>& queue) {
  queue.await_filled();
  const Tile tile = shared.tiles[queue.slot];
  queue.release();
  return tile;
}

// The first block of a cluster claims for all of them. Tiles that are dealt out in turn need no counter, but measure slower.
INLINE u32 claim(Shared& shared, Cursor<QUEUED_CLAIMS>& claims, u32* claimed) {
  u32 index;
  if (blockIdx.x % CLUSTER == 0) {
    index = atomicAdd(claimed, 1);
    for (int block = 1; block < CLUSTER; block++) send(block, shared.claims[claims.slot], index, claims.filled());
  } else {
    claims.filled().arrive_expecting(sizeof(index));
    claims.await_filled();
    index = shared.claims[claims.slot];
  }
  claims.advance();
  return index;
}

// A cluster that retires leaves after SHIFT_STEPS, and a later one of the grid takes its place, unless a waiting
// collective does. The grid has so many retiring clusters more than run at once. Of those that run at once, the first
// yielding take part in this, and the others stay until no tile is left.
struct Shifts {
  u32 retiring, yielding;

  INLINE bool retires() const {
    const u32 cluster = blockIdx.x / CLUSTER, at_once = gridDim.x / CLUSTER - retiring;
    return cluster < at_once ? cluster < min(yielding, retiring) : cluster - at_once + yielding < retiring;
  }
};

// The stages do not cover the latency of a memory that the epilogue keeps busy, so a later step is called into the
// L2 cache. The tiles that share a panel take turns at that.
constexpr int PREFETCHED_STEPS = 4, TURNS = 8;

template <class Problem> INLINE void prefetch_step(const Problem& problem, const Tile& tile, i32 step) {
  if ((tile.row / (CLUSTER * TILE_ROWS) + step) % TURNS == 0) {
    UNROLLED(i, B_PANELS / CLUSTER) prefetch_panel(problem.b_corner(tile, step, i * CLUSTER + blockIdx.x % CLUSTER));
  }
  if ((tile.column / TILE_COLUMNS + step) % TURNS == 0) UNROLLED(i, MULTIPLIERS) prefetch_panel(problem.a_corner(tile, step, i));
}

// One thread claims the tiles and drives TMA.
template <class Problem> INLINE void run_loader(Shared& shared, Problem problem, u32* claimed, Shifts shifts) {
  Cursor<QUEUED_CLAIMS> claims{shared.claim_ring};
  Cursor<QUEUED_TILES> queue{shared.tile_ring};
  Cursor<STAGES> stage{shared.stage_ring};
  for (u32 worked = 0;;) {
    const bool retires = shifts.retires() && worked >= SHIFT_STEPS;
    const Tile tile = retires ? no_more_tiles() : problem.tile(claim(shared, claims, claimed));
    worked += tile.steps();
    queue.await_empty();
    shared.tiles[queue.slot] = tile;
    queue.filled().arrive();
    queue.advance();
    if (tile.ends_work()) break;
    const int a_panels = GATHERED ? 0 : tile.needs(0) + tile.needs(1);
#pragma unroll 1
    for (i32 step = 0; step < tile.steps(); step++, stage.advance()) {
      stage.await_empty();
      stage.filled().arrive_expecting((a_panels + B_PANELS) * PANEL_BYTES);
      UNROLLED(i, MULTIPLIERS) {
        if (i < a_panels) copy_panel(shared.panel(stage.slot, i), problem.a_corner(tile, step, i), stage.filled());
      }
      UNROLLED(i, B_PANELS / CLUSTER) {
        const int panel = i * CLUSTER + blockIdx.x % CLUSTER;
        const u32 to = shared.panel(stage.slot, MULTIPLIERS + panel);
        if (CLUSTER > 1) broadcast_panel<CLUSTER>(to, problem.b_corner(tile, step, panel), stage.filled());
        else copy_panel(to, problem.b_corner(tile, step, panel), stage.filled());
      }
      if (Problem::PREFETCHES && step + PREFETCHED_STEPS < tile.steps()) prefetch_step(problem, tile, step + PREFETCHED_STEPS);
    }
  }
  // A block must stay for as long as others arrive at its barriers.
  for (int i = 0; CLUSTER > 1 && i < STAGES; i++, stage.advance()) stage.await_empty();
}

// A Table holds the rows that make up a, if they are GATHERED. An index outside it picks zeros.
struct Table {
  const T* elements;
  const i32* indices;
  u32 rows, width;
};

// TMA cannot gather rows, so warps of their own copy them in chunks. Eight adjacent threads take a line.
INLINE void gather(Shared& shared, const Table& table) {
  constexpr int LINES_AT_ONCE = 32 * GATHERING_WARPS / 8, OWN_LINES = GATHERED ? TILE_ROWS / LINES_AT_ONCE : 1;
  Cursor<QUEUED_TILES> queue{shared.tile_ring};
  Cursor<STAGES> stage{shared.stage_ring};
  const int first_line = (threadIdx.x - 32) / 8, chunk = threadIdx.x % 8;
  for (;;) {
    const Tile tile = take_tile(shared, queue);
    if (tile.ends_work()) return;
    u32 picked[OWN_LINES];
    UNROLLED(i, OWN_LINES) {
      const int line = first_line + i * LINES_AT_ONCE;
      picked[i] = line < tile.rows ? table.indices[tile.row + line] : -1;
    }
    for (i32 step = 0; step < tile.steps(); step++, stage.advance()) {
      const u32 element = tile.first + step * STEP + chunk * (STEP / 8);
      stage.await_empty();
      UNROLLED(i, OWN_LINES) {
        copy_chunk(shared.panel(stage.slot, 0) + swizzled(first_line + i * LINES_AT_ONCE, chunk),
                   table.elements + element + u64(picked[i]) * table.width, picked[i] < table.rows && element < table.width);
      }
      stage.filled().arrive_after_chunks();
    }
  }
}

template <class Problem> INLINE void run_gatherer(Shared& shared, const Problem& problem) {
  if constexpr (GATHERED) gather(shared, problem.table);
}

INLINE void stage_sums(Shared& shared, int multiplier, const Sums& sums, int round) {
  const int lane = threadIdx.x % 32, top = multiplier * PANEL_LINES + threadIdx.x % WARPGROUP / 32 * 16;
  UNROLLED(j, STAGED_COLUMNS / 16) {
    const f32* eight = sums + (round * STAGED_COLUMNS / 16 + j) * 8;
    if constexpr (sizeof(Sum) == 2) {
      u32 pairs[4];
      UNROLLED(i, 4) pairs[i] = narrow_pair<Sum>(eight[2 * i], eight[2 * i + 1]);
      store_fragments(shared_address(shared.staged_at(top + lane % 16, 16 * j + lane / 16 * 8)), pairs);
    } else {
      UNROLLED(i, 4) {
        char* to = shared.staged_at(top + i % 2 * 8 + lane / 4, 16 * j + i / 2 * 8 + lane % 4 * 2);
        *reinterpret_cast<Pack<f32, 2>*>(to) = {eight[2 * i], eight[2 * i + 1]};
      }
    }
  }
}

// multiply_stage starts on so many slices of the next stage, and gives back the stage before it.
template <class Problem, int COUNT>
INLINE void multiply_stage(Shared& shared, int multiplier, Sums& sums, Cursor<STAGES>& stage, Cursor<STAGES>& used, bool follows) {
  stage.await_filled();
  if (GATHERED) fence_async_path();
  start_product<T, B, Problem::A_ALONG_K, Problem::B_ALONG_K, COUNT>(
      sums, shared.panel(stage.slot, multiplier), shared.panel(stage.slot, MULTIPLIERS), follows);
  await_products<1>(sums);
  if (follows) used.release_as_warp<CLUSTER>();
  stage.advance();
}

template <class Problem> INLINE void run_multiplier(Shared& shared, const Problem& problem, int multiplier) {
  Cursor<QUEUED_TILES> queue{shared.tile_ring};
  Cursor<STAGES> stage{shared.stage_ring}, used{shared.stage_ring};
  Cursor<1> staged{shared.staged_ring};
  Sums sums;
  f32 scale = 1;
  if constexpr (is_float8<T>) scale = problem.scale();
  for (;;) {
    const Tile tile = take_tile(shared, queue);
    if (tile.ends_work()) return;
    const i32 steps = tile.steps();
    if (!tile.needs(multiplier)) {
      for (i32 step = 0; step < steps; step++, stage.advance()) {
        stage.await_filled();
        used.release_as_warp<CLUSTER>();
      }
      for (int round = 0; round < ROUNDS; round++, staged.advance()) {
        staged.await_empty();
        staged.filled().arrive();
      }
      continue;
    }
    constexpr bool ENDS_SHORT = Problem::LAST_SLICES < SLICES;
#pragma unroll 1
    for (i32 step = 0; step < steps - ENDS_SHORT; step++) multiply_stage<Problem, SLICES>(shared, multiplier, sums, stage, used, step > 0);
    if constexpr (ENDS_SHORT) multiply_stage<Problem, Problem::LAST_SLICES>(shared, multiplier, sums, stage, used, steps > 1);
    await_products<0>(sums);
    used.release_as_warp<CLUSTER>();
    if (is_float8<T>) UNROLLED(i, sizeof(sums) / sizeof(f32)) sums[i] *= scale;
    UNROLLED(round, ROUNDS) {
      staged.await_empty();
      stage_sums(shared, multiplier, sums, round);
      staged.filled().arrive();
      staged.advance();
    }
  }
}

// A finishing thread takes a pack of each part, in every so many rows.
constexpr int FINISHED_PACK = 16 / sizeof(Sum), LANES_IN_ROW = STAGED_COLUMNS / PARTS / FINISHED_PACK, ROWS_AT_ONCE = FINISHERS / LANES_IN_ROW;

INLINE u32 finisher_index() { return threadIdx.x - (WARPGROUP - FINISHERS); }

// finish_round runs the epilogue on what is staged. A thread works on a batch of adjacent rows while it loads
// the epilogue's inputs for its next, and calls the one after that into the L2 cache. It starts on that while it waits for the sums.
template <class Problem, class Epilogue>
INLINE void finish_round(Shared& shared, const Problem& problem, const Epilogue& epilogue, const Tile& tile, int round,
                         Cursor<1>& staged, f32 (&totals)[FINISHED_PACK]) {
  using Inputs = typename Epilogue::Inputs;
  constexpr int BATCH = sizeof(Inputs) <= 48 ? 4 : 2, STRIDE = BATCH * ROWS_AT_ONCE;
  const u32 own = finisher_index() % LANES_IN_ROW * FINISHED_PACK, in_first_part = own / PANEL_LINES * PARTS * PANEL_LINES + own % PANEL_LINES;
  const i32 column = tile.column + round * STAGED_COLUMNS / PARTS + own, rows = column < problem.columns ? tile.rows : 0;
  const auto constants = epilogue.fetch_constants(column, rows > 0);
  Inputs now[BATCH], next[BATCH];
  const auto fetch = [&](Inputs (&batch)[BATCH], i32 first) {
    UNROLLED(i, BATCH) batch[i] = epilogue.fetch(problem.result_row(tile, i64(first) + i), column, first + i < rows);
  };
  const auto prefetch = [&](i32 first) {
    UNROLLED(i, BATCH) epilogue.prefetch(problem.result_row(tile, i64(first) + i), column, first + i < rows);
  };
  i32 first = finisher_index() / LANES_IN_ROW * BATCH;
  fetch(now, first);
  fetch(next, first + STRIDE);
  prefetch(first + 2 * STRIDE);
  staged.await_filled();
#pragma unroll 1
  for (; first < rows; first += STRIDE) {
    Pack<Sum, FINISHED_PACK> packs[BATCH][PARTS];
    UNROLLED(i, BATCH) UNROLLED(part, PARTS) {
      packs[i][part] = load<FINISHED_PACK>(reinterpret_cast<Sum*>(shared.staged_at(first + i, in_first_part + part * PANEL_LINES)));
    }
    UNROLLED(i, BATCH) epilogue.finish(problem.result_row(tile, i64(first) + i), column, packs[i], now[i], constants, totals, first + i < rows);
    // Anywhere else in the loop, the compiler would put off these loads until they are needed.
    UNROLLED(i, BATCH) now[i] = next[i];
    fetch(next, first + 2 * STRIDE);
    prefetch(first + 3 * STRIDE);
  }
  staged.release();
}

INLINE void await_finishers() { asm volatile("bar.sync 1, %0;" ::"n"(FINISHERS) : "memory"); }

// store_totals adds up the threads' totals of each column, in a fixed order, into a row for the tile.
template <class Epilogue>
INLINE void store_totals(Shared& shared, const Epilogue& epilogue, i32 columns, const Tile& tile, const f32 (&totals)[FINISHED_PACK]) {
  const int thread = finisher_index();
  await_finishers();
  store(shared.totals + thread * FINISHED_PACK, totals);
  await_finishers();
  for (int column = thread; column < min(TILE_COLUMNS, columns - tile.column); column += FINISHERS) {
    f32 total = 0;
    UNROLLED(row, ROWS_AT_ONCE) total += shared.totals[row * TILE_COLUMNS + column];
    epilogue.store_total(i64(tile.row / TILE_ROWS) * columns + tile.column + column, total);
  }
}

// An Epilogue whose work is not elementwise overloads finish_tile.
template <class Problem, class Epilogue>
INLINE void finish_tile(Shared& shared, const Problem& problem, const Epilogue& epilogue, const Tile& tile, Cursor<1>& staged) {
  f32 totals[FINISHED_PACK] = {};
#pragma unroll 1
  for (int round = 0; round < ROUNDS; round++) finish_round(shared, problem, epilogue, tile, round, staged, totals);
  if constexpr (Epilogue::TOTALS) {
    static_assert(!Epilogue::TOTALS || ROUNDS == 1);
    if (tile.needs(0)) store_totals(shared, epilogue, problem.columns, tile, totals);
  }
}

template <class Problem, class Epilogue> INLINE void run_finisher(Shared& shared, const Problem& problem, const Epilogue& epilogue) {
  Cursor<QUEUED_TILES> queue{shared.tile_ring};
  Cursor<1> staged{shared.staged_ring};
  for (;;) {
    const Tile tile = take_tile(shared, queue);
    if (tile.ends_work()) return;
    finish_tile(shared, problem, epilogue, tile, staged);
  }
}

// run_matmul is the body of a kernel of THREADS threads. claimed counts the tiles taken, and starts at 0.
template <class Problem, class Epilogue> INLINE void run_matmul(const Problem& problem, const Epilogue& epilogue, u32* claimed, Shifts shifts) {
  extern __shared__ __align__(1024) char memory[]; // The swizzle repeats every 1,024 bytes of the address.
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.tile_ring.init(1, THREADS - 32);
    shared.stage_ring.init(1 + 32 * GATHERING_WARPS, CLUSTER * MULTIPLIERS * WARPS);
    shared.claim_ring.init(1, 1);
    shared.staged_ring.init(MULTIPLIERS * WARPGROUP, FINISHERS);
    fence_async_path();
  }
  if (CLUSTER > 1) await_cluster();
  else __syncthreads();
  await_previous_kernel();

  // The shuffle tells the compiler that a warp's threads all take the same branch.
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  if (warp >= WARPS) run_multiplier(shared, problem, warp / WARPS - 1);
  else if (warp > GATHERING_WARPS) run_finisher(shared, problem, epilogue);
  else if (warp > 0) run_gatherer(shared, problem);
  else if (elected()) run_loader(shared, problem, claimed, shifts);
}
