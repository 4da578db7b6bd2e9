// Cross-entropy inside the product that makes the logits, which saves a pass over the largest tensor of a language model.
//
// The softmax of a row is exp(logit - level), divided by its sum, whatever the level. So the epilogue stores those
// powers, and the division is left to the products that read them. bf16 has the range of f32, so the level need only
// lie near the row's greatest logit. The target's logit nearly always does, and find_bases computes it beforehand.
// A tile that has a logit far above it takes a level of its own, and settle_rows then rewrites that row.
//
// Parameters: those of dense_problem.cu; Target; INVALID_TARGET.

// No power exceeds exp(HEADROOM), which leaves the gradients' sums and scales far from the ends of f32's range.
constexpr f32 HEADROOM = 32;
constexpr int V = FINISHED_PACK, ROW_THREADS = 256, NO_COLUMN = -1;

// A Base is the least level of a row's tiles, and the column of its target.
struct alignas(8) Base { f32 level; i32 target; };
// A Share is the sum of one tile's powers in one row.
struct alignas(8) Share { f32 level, sum; };

INLINE f32 greater(f32 a, f32 b) { return max(a, b); }

// power is exp(logit - level) in two instructions. The level's rounding is the same for all the logits under it.
INLINE f32 power(f32 logit, f32 level) { return quick_exp2(fma(logit, LOG2_E, __fmul_rn(level, -LOG2_E))); }

// A warp takes a row.
KERNEL(ROW_THREADS) find_bases(i32 m, i32 k, i32 valid, const T* x, i64 x_pitch, const T* w, i64 w_pitch, const Target* targets,
                               Base* bases, f32* picked) {
  await_previous_kernel();
  const i64 row = thread_index<i64>() / 32;
  if (row >= m) return;
  const i64 target = targets[row];
  const bool inside = u64(target) < valid;
  x += row * x_pitch, w += (inside ? target : 0) * w_pitch;
  f32 logit[1] = {};
#pragma unroll 4
  for (i32 at = threadIdx.x % 32 * V; at < k; at += 32 * V) {
    const auto a = load<V>(x + at), b = load<V>(w + at);
    UNROLLED(j, V) logit[0] += a[j] * b[j];
  }
  across<32>(logit, Add());
  if (threadIdx.x % 32 > 0) return;
  // The product rounds its logits, and one of them must reach the level, lest the whole row underflow.
  bases[row] = {logit[0] - abs(logit[0]) / 64, inside ? i32(target) : NO_COLUMN};
  if (!inside) picked[row] = target == INVALID_TARGET ? __int_as_float(0x7fffffff) : 0;
}

struct Powers {
  i32 valid; // columns
  const Base* bases;
  f32* picked;
  T* powers;
  Share* shares;
};

INLINE i32 tiles_across(i32 columns) { return (columns - 1) / TILE_COLUMNS + 1; }

// mask_padding puts minus infinity in all but so many columns.
INLINE void mask_padding(Pack<T, V>& logits, i32 valid) {
  UNROLLED(i, V / 2) {
    const u32 kept = valid > 2 * i + 1 ? 0xffffffff : valid > 2 * i ? 0xffff : 0;
    logits.pairs[i] = logits.pairs[i] & kept | 0xff80ff80 & ~kept;
  }
}

template <int PACKS> INLINE f32 greatest(const Pack<T, V> (&logits)[PACKS]) {
  Pack<T, 2> top = {logits[0].pairs[0]};
  UNROLLED(p, PACKS) UNROLLED(i, V / 2) asm("max.bf16x2 %0, %0, %1;" : "+r"(top.pairs[0]) : "r"(logits[p].pairs[i]));
  return max(top[0], top[1]);
}

// A few lanes share a row. The finishers are few, and the product keeps shared memory and shuffles slow to answer. So each
// turn loads the logits for the next, and adds up the powers of the one before.
INLINE void finish_tile(Shared& shared, const Dense& problem, const Powers& out, const Tile& tile, Cursor<1>& staged) {
  constexpr int LANES = 8, PACKS = TILE_COLUMNS / LANES / V, AT_ONCE = FINISHERS / LANES;
  static_assert(ROUNDS == 1 && 2 * LANES * AT_ONCE >= TILE_ROWS);
  const int lane = finisher_index() % LANES, first = finisher_index() / LANES, tiles = tiles_across(problem.columns);
  const i32 column = tile.column + lane * V;
  // The lanes load the bases of all their turns while the product still runs.
  const auto base_of = [&](int turn) { return out.bases[min(tile.row + first + turn * AT_ONCE, problem.m - 1)]; };
  const Base early = base_of(lane), late = base_of(LANES + lane);
  staged.await_filled();

  struct Line { Pack<T, V> logits[PACKS]; f32 level; };
  const auto fetch = [&](int turn) {
    Line line;
    UNROLLED(p, PACKS) line.logits[p] = load<V>(reinterpret_cast<T*>(shared.staged_at((first + turn * AT_ONCE) % TILE_ROWS, (p * LANES + lane) * V)));
    line.level = __shfl_sync(WHOLE_WARP, turn < LANES ? early.level : late.level, turn, LANES);
    return line;
  };
  T* powers = out.powers + i64(tile.row + first) * problem.columns + column;
  Share* const shares = out.shares + i64(tile.row + first) * tiles + tile.column / TILE_COLUMNS;
  const auto of_row = [](Share own) {
    f32 sum[] = {own.sum};
    across<LANES>(sum, Add());
    return Share{own.level, sum[0]};
  };
  const auto store_share = [&](int turn, Share share) {
    if (lane == 0 && u32(first + turn * AT_ONCE) < tile.rows) shares[turn * AT_ONCE * tiles] = share;
  };
  Line next = fetch(0);
  Share share = {};
  int turn = 0;
#pragma unroll 1
  for (; first - first % (32 / LANES) + turn * AT_ONCE < tile.rows; turn++, powers += i64(AT_ONCE) * problem.columns) {
    Line now = next;
    next = fetch(turn + 1); // After the branches, the compiler would put it off until the stores are done.
    if (tile.column + TILE_COLUMNS > out.valid) UNROLLED(p, PACKS) mask_padding(now.logits[p], out.valid - column - p * LANES * V);
    f32 least[] = {greatest(now.logits) - HEADROOM};
    if (__any_sync(WHOLE_WARP, least[0] > now.level)) across<LANES>(least, greater), now.level = max(now.level, least[0]);
    const Share before = of_row(share);
    share = {now.level, 0};
    UNROLLED(p, PACKS) {
      f32 wide[V], sum = 0;
      UNROLLED(j, V) wide[j] = power(now.logits[p][j], now.level), sum = j ? sum + wide[j] : wide[j];
      share.sum += sum;
      now.logits[p].fill(wide);
      store_if(first + turn * AT_ONCE < tile.rows && column + p * LANES * V < problem.columns, powers + p * LANES * V, now.logits[p]);
    }
    store_share(turn - 1, before);
  }
  if (turn > 0) store_share(turn - 1, of_row(share));
  UNROLLED(i, 2) {
    const int line = first + (i * LANES + lane) * AT_ONCE;
    const u32 target = (i ? late : early).target - tile.column;
    if (line < tile.rows && target < TILE_COLUMNS) out.picked[tile.row + line] = widen(*reinterpret_cast<T*>(shared.staged_at(line, target)));
  }
  staged.release();
}

KERNEL(THREADS, 1) __cluster_dims__(CLUSTER) linear_loss(i32 m, i32 columns, i32 valid, const Base* bases, f32* picked, T* powers, Share* shares,
                                                         u32* claimed, u32 retiring, u32 yielding, const __grid_constant__ Factors factors) {
  run_matmul(Dense{factors, m, columns}, Powers{valid, bases, picked, powers, shares}, claimed, {retiring, yielding});
}

// A warp takes a row. It adds up the shares, and corrects the target's power so that the scale makes the row a gradient.
KERNEL(ROW_THREADS) settle_rows(i32 m, i32 columns, const Base* bases, const f32* picked, T* powers, const Share* shares,
                                const f32* d_log_sum_exp, const f32* d_picked, f32* log_sum_exp, f32* scales) {
  await_previous_kernel();
  const i64 row = thread_index<i64>() / 32;
  if (row >= m) return;
  const i32 lane = threadIdx.x % 32, tiles = tiles_across(columns);
  const Base base = bases[row];
  powers += row * columns, shares += row * tiles;
  f32 level[] = {base.level}, sum[1] = {};
#pragma unroll 8
  for (i32 tile = lane; tile < tiles; tile += 32) level[0] = max(level[0], shares[tile].level);
  across<32>(level, greater);
#pragma unroll 8
  for (i32 tile = lane; tile < tiles; tile += 32) sum[0] += shares[tile].sum * quick_exp(shares[tile].level - level[0]);
  across<32>(sum, Add());

  f32 scale = d_log_sum_exp[row] / sum[0], at_target = power(picked[row], level[0]);
  if (level[0] == base.level && d_picked[row] == -d_log_sum_exp[row]) {
    at_target -= sum[0];
  } else {
    each_pack<V>(powers, lane * V, columns, 32 * V, [&](i32 column, Pack<T, V> pack) {
      const f32 factor = scale * quick_exp(shares[column / TILE_COLUMNS].level - level[0]);
      f32 gradient[V];
      UNROLLED(j, V) gradient[j] = pack[j] * factor;
      store(powers + column, gradient);
    });
    at_target = at_target * scale + d_picked[row], scale = 1;
  }
  __syncwarp();
  if (lane > 0) return;
  if (base.target != NO_COLUMN) powers[base.target] = narrow<T>(at_target);
  log_sum_exp[row] = level[0] + log(sum[0]), scales[row] = scale;
}
