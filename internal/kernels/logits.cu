// Cross-entropy over the logits, the largest tensor of a language model. The statistics keep a running
// maximum so that they read the logits once, and the gradient may be written over them. Where both
// are one launch, the row waits in shared memory between them, so memory is read once and written once.
// A block takes a row, or on Hopper a cluster of small blocks takes a long one: several of those fit on a multiprocessor,
// so that some read while others write. Rows of odd length start anywhere, so their ragged ends go singly.
//
// Parameters: T; Target; V elements to a pack; LANES threads to a block; CLUSTER blocks to a row; Index; HELD
// packs of each thread in shared memory; EMPTY_LOG_SUM_EXP; INVALID_TARGET.

using W = Wide<T>;

constexpr int ROW_LANES = CLUSTER * LANES;

INLINE u32 row_index() { return blockIdx.x / CLUSTER; }
INLINE u32 lane_in_row() { return blockIdx.x % CLUSTER * LANES + threadIdx.x; }

// A cluster's barrier has two halves, so that a block can work between them.
INLINE void arrive_in_cluster() {
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}
INLINE void await_cluster() {
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// A Row's valid columns are a ragged head, whole packs up to the tail, and the rest.
struct Row {
  const T* from;
  Index valid, head, tail, target; // the target is past every column if it lies on another rank
  bool invalid;                    // the target names no class on any rank
  INLINE Row(const T* logits, const Target* targets, Index width, i64 offset, Index valid)
      : from(logits + u64(row_index()) * width), valid(valid) {
    head = min(valid, Index(-(u64(from) / sizeof(T)) % V)), tail = head + (valid - head) / V * V;
    const u64 column = u64(targets[row_index()]) - offset;
    invalid = i64(targets[row_index()]) == INVALID_TARGET;
    target = column < valid ? column : ~Index(0);
  }
  // each calls use(column, pack) with this thread's packs, of V or of 1, from the given one on.
  template <class Use> INLINE void each(Index first, Use use) const {
    each_pack<V>(from, first, tail, Index(ROW_LANES * V), use);
    if (lane_in_row() < head) use(Index(lane_in_row()), load<1>(from + lane_in_row()));
    if (tail + lane_in_row() < valid) use(tail + lane_in_row(), load<1>(from + tail + lane_in_row()));
  }
  INLINE Index first() const { return head + lane_in_row() * V; }
  INLINE W picked() const { return target < valid ? widen(from[target]) : invalid ? W(__int_as_float(0x7fffffff)) : 0; }
};

struct LogSumExp {
  // Starting finite keeps masked logits of minus infinity from making NaN.
  W top = same<W, f32> ? -3.4028234663852886e38 : -1.7976931348623157e308, sum = 0;
  template <int N> INLINE void add(Pack<T, N> pack) {
    W higher = top;
    UNROLLED(j, N) higher = max(higher, pack[j]);
    sum *= quick_exp(top - higher);
    top = higher;
    UNROLLED(j, N) sum += quick_exp(pack[j] - top);
  }
  // of_row is also a barrier for the row's threads. In a cluster they must have arrived once before, to show that their blocks run.
  INLINE W of_row(Index valid) const {
    W highest[] = {top};
    across<LANES>(highest, [](W a, W b) { return max(a, b); });
    W total[] = {sum * quick_exp(top - highest[0])};
    across<LANES>(total, Add());
    LogSumExp whole{highest[0], total[0]};
#if CLUSTER > 1
    whole = whole.of_cluster();
#else
    __syncthreads();
#endif
    return valid > 0 ? whole.top + log(whole.sum) : W(EMPTY_LOG_SUM_EXP);
  }
#if CLUSTER > 1
  INLINE LogSumExp of_cluster() const {
    __shared__ W of_block[CLUSTER][2];
    await_cluster();
    if (threadIdx.x < CLUSTER) {
      W* to;
      asm("mapa.u64 %0, %1, %2;" : "=l"(to) : "l"(of_block[blockIdx.x % CLUSTER]), "r"(threadIdx.x));
      to[0] = top, to[1] = sum;
    }
    __syncwarp();
    arrive_in_cluster();
    await_cluster();
    LogSumExp whole;
    UNROLLED(block, CLUSTER) whole.top = max(whole.top, of_block[block][0]);
    UNROLLED(block, CLUSTER) whole.sum += of_block[block][1] * quick_exp(of_block[block][0] - whole.top);
    return whole;
  }
#endif
};

struct Gradient {
  T* to;
  Index target;
  W level, scale, extra;
  template <int N> INLINE void operator()(Index column, Pack<T, N> pack) const {
    W d[N];
    UNROLLED(j, N) d[j] = scale * quick_exp(pack[j] - level);
    if (target - column < N) UNROLLED(j, N) d[j] += target - column == j ? extra : 0;
    store(to + column, d);
  }
  INLINE void clear_padding(Index valid, Index width) const {
    for (Index column = valid + lane_in_row(); column < width; column += ROW_LANES) to[column] = T{};
  }
};

KERNEL(LANES) logit_stats(const T* logits, const Target* targets, W* log_sum_exp, W* picked, Index width, i64 offset,
                          Index valid) {
  await_previous_kernel();
  const Row row(logits, targets, width, offset, valid);
  LogSumExp running;
  row.each(row.first(), [&](Index, auto pack) { running.add(pack); });
  const W level = running.of_row(valid);
  if (lane_in_row() == 0) log_sum_exp[row_index()] = level, picked[row_index()] = row.picked();
}

KERNEL(LANES) logit_grad(const T* logits, const Target* targets, const W* log_sum_exp, const W* d_log_sum_exp,
                         const W* d_picked, T* d_logits, Index width, i64 offset, Index valid) {
  await_previous_kernel();
  const Row row(logits, targets, width, offset, valid);
  const Gradient gradient{d_logits + u64(row_index()) * width, row.target, log_sum_exp[row_index()],
                          d_log_sum_exp[row_index()], d_picked[row_index()]};
  row.each(row.first(), gradient);
  gradient.clear_padding(valid, width);
}

#if CLUSTER > 1
#define IN_CLUSTERS __cluster_dims__(CLUSTER)
#else
#define IN_CLUSTERS
#endif

KERNEL(LANES) IN_CLUSTERS logit_loss(const T* logits, const Target* targets, const W* d_log_sum_exp, const W* d_picked,
                                     W* log_sum_exp, W* picked, T* d_logits, Index width, i64 offset, Index valid) {
  await_previous_kernel();
  arrive_in_cluster();
  extern __shared__ Pack<T, V> held[];
  const Row row(logits, targets, width, offset, valid);
  const Index end = min(row.tail, row.head + Index(HELD * ROW_LANES * V));
  const W scale = d_log_sum_exp[row_index()], extra = d_picked[row_index()], own = lane_in_row() == 0 ? row.picked() : 0;
  LogSumExp running;
  Pack<T, V>* slot = held + threadIdx.x;
  row.each(row.first(), [&](Index column, auto pack) {
    running.add(pack);
    if constexpr (sizeof(pack) == sizeof(held[0])) if (column < end) *slot = pack, slot += LANES;
  });
  // The target's logit has been read before any thread gets past this, and overwrites it.
  const Gradient gradient{d_logits + u64(row_index()) * width, row.target, running.of_row(valid), scale, extra};
  if (lane_in_row() == 0) log_sum_exp[row_index()] = gradient.level, picked[row_index()] = own;
  Index column = row.first();
  slot = held + threadIdx.x;
#pragma unroll 2
  for (; column < end; column += ROW_LANES * V, slot += LANES) gradient(column, *slot);
  row.each(column, gradient);
  gradient.clear_padding(valid, width);
}
