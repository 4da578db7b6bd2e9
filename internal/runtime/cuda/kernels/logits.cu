// The two passes of cross-entropy over the logits, the largest tensor of a language model. The first
// keeps a running maximum so that it reads them once; the second may write their gradient over them.
// A block takes a row. Rows of odd length start anywhere, so their ragged ends go singly.
//
// Parameters: T; Target; V elements to a pack; LANES threads to a block; Index; EMPTY_LOG_SUM_EXP.

using W = Wide<T>;

// each_logit calls use(column, pack) with packs of V or of 1 that cover the valid columns.
template <class Use> INLINE void each_logit(const T* row, Index valid, Use use) {
  const Index head = min(valid, Index(-(u64(row) / sizeof(T)) % V)), tail = head + (valid - head) / V * V;
  each_pack<V>(row, head + threadIdx.x * V, tail, Index(LANES * V), use);
  if (threadIdx.x < head) use(Index(threadIdx.x), load<1>(row + threadIdx.x));
  if (tail + threadIdx.x < valid) use(tail + threadIdx.x, load<1>(row + tail + threadIdx.x));
}

// target_column is past every column if the target lies on another rank.
INLINE Index target_column(const Target* targets, i64 offset, Index valid) {
  const u64 column = u64(targets[blockIdx.x]) - offset;
  return column < valid ? column : ~Index(0);
}

KERNEL(LANES) logit_stats(const T* logits, const Target* targets, W* log_sum_exp, W* picked, Index width, i64 offset,
                          Index valid) {
  await_previous_kernel();
  const T* row = logits + u64(blockIdx.x) * width;
  // Starting finite keeps masked logits of minus infinity from making NaN.
  W top = same<W, f32> ? -3.4028234663852886e38 : -1.7976931348623157e308, sum = 0;
  each_logit(row, valid, [&](Index, auto pack) {
    constexpr int N = sizeof(pack) / sizeof(T);
    W higher = top;
    UNROLLED(j, N) higher = max(higher, pack[j]);
    sum *= quick_exp(top - higher);
    top = higher;
    UNROLLED(j, N) sum += quick_exp(pack[j] - top);
  });
  W highest[] = {top};
  across<LANES>(highest, [](W a, W b) { return max(a, b); });
  W total[] = {sum * quick_exp(top - highest[0])};
  across<LANES>(total, Add());
  if (threadIdx.x > 0) return;
  const Index target = target_column(targets, offset, valid);
  log_sum_exp[blockIdx.x] = valid > 0 ? highest[0] + log(total[0]) : W(EMPTY_LOG_SUM_EXP);
  picked[blockIdx.x] = target < valid ? widen(row[target]) : 0;
}

KERNEL(LANES) logit_grad(const T* logits, const Target* targets, const W* log_sum_exp, const W* d_log_sum_exp,
                         const W* d_picked, T* d_logits, Index width, i64 offset, Index valid) {
  await_previous_kernel();
  const u64 start = u64(blockIdx.x) * width;
  const Index target = target_column(targets, offset, valid);
  const W level = log_sum_exp[blockIdx.x], scale = d_log_sum_exp[blockIdx.x], extra = d_picked[blockIdx.x];
  each_logit(logits + start, valid, [&](Index column, auto pack) {
    constexpr int N = sizeof(pack) / sizeof(T);
    W d[N];
    UNROLLED(j, N) d[j] = scale * quick_exp(pack[j] - level) + (target - column == j ? extra : 0);
    store(d_logits + start + column, d);
  });
  for (Index column = valid + threadIdx.x; column < width; column += LANES) d_logits[start + column] = T{};
}
