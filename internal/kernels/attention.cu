// Attention of any type and shape, without the tensor cores. A few threads share one query, or in
// the last kernel one key, and stream the other side past it, so the scores never exist in memory.
// A block's rows all read the same operand at the same time, which the cache turns into one load.
//
// Parameters: those of attention_problem.cu; V elements to a pack; LANES threads to a row; LISTED, to work only on
// what ragged.cu has left over.

constexpr int THREADS = 128, ROWS = THREADS / LANES;

// A Vector is one thread's part of a head of N elements.
template <int N>
struct Vector {
  static constexpr int ITEMS = (N + LANES * V - 1) / (LANES * V);
  W at[ITEMS][V] = {};
  static INLINE int column(int i) { return (i * LANES + threadIdx.x % LANES) * V; }
  static INLINE bool holds(int i) { return i < N / (LANES * V) || column(i) < N; }
  Vector() = default;
  INLINE Vector(const T* token, i64 head) {
    UNROLLED(i, ITEMS) if (holds(i)) {
      const auto pack = load<V>(token + head * N + column(i));
      UNROLLED(j, V) at[i][j] = pack[j];
    }
  }
  INLINE W dot(const Vector& other) const {
    W sums[V] = {}, sum[] = {0};
    UNROLLED(i, ITEMS) UNROLLED(j, V) sums[j] += at[i][j] * other.at[i][j];
    UNROLLED(j, V) sum[0] += sums[j];
    across<LANES>(sum, Add());
    return sum[0];
  }
  INLINE void scale(W by) { UNROLLED(i, ITEMS) UNROLLED(j, V) at[i][j] *= by; }
  INLINE void add(W weight, const Vector& term) { UNROLLED(i, ITEMS) UNROLLED(j, V) at[i][j] += weight * term.at[i][j]; }
  INLINE void save(T* token, i64 head) const { UNROLLED(i, ITEMS) if (holds(i)) store(token + head * N + column(i), at[i]); }
};
using Key = Vector<SIZE>;
using Value = Vector<VALUE_SIZE>;

// A Place is the query or key that a thread works on, and the positions on the other side that it must visit.
// Threads past the end repeat the last row, to keep the shuffles whole, and are not live.
struct Place {
  i64 batch, head, position, first, end;
  bool live;

  // The threads of a warp share their shuffles, so all take as many steps as the one that needs most.
  INLINE int steps() const {
    int most[] = {int(end - first)};
    across<32>(most, [](int a, int b) { return max(a, b); });
    return most[0];
  }
  INLINE i64 visited(int step) const { return first + step < end ? first + step : 0; }
};

// each_place gives a block its share of a sequence's queries, or of its keys.
template <bool OF_KEYS, class Work> INLINE void each_place(const Problem& p, Work work) {
  const i64 batch = blockIdx.x / u32(p.blocks), length = OF_KEYS ? p.keys : p.seq, heads = OF_KEYS ? p.kv_heads : p.kv_heads * p.group;
  const u32 count = LISTED ? p.leftover_counts[batch] : length, tiles = (count + ROWS - 1) / ROWS;
  for (u32 tile = blockIdx.x % u32(p.blocks); tile < tiles * heads; tile += p.blocks) {
    const u32 row = tile % tiles * ROWS + threadIdx.x / LANES, own = min(row, count - 1);
    const Leftover listed = LISTED ? p.leftovers[batch * length + own] : Leftover{int(own), 0, int(OF_KEYS ? p.seq : p.keys)};
    const i64 at = listed.position, first = OF_KEYS ? p.first_query(at) : p.first_key(at), end = OF_KEYS ? p.end_query(at) : p.end_key(at);
    work(Place{batch, tile / tiles, at, max(first, i64(listed.first)), min(end, i64(listed.end)), row < count});
  }
}

// A Query adds where its token lies in the output, and its row in the statistics.
struct Query : Place {
  i64 token, statistic, kv_head;
  INLINE Query(const Problem& p, const Place& place) : Place(place) {
    const i64 heads = p.kv_heads * p.group;
    token = p.query_at(heads * VALUE_SIZE, batch, position);
    statistic = (batch * heads + head) * p.seq + position;
    kv_head = head / p.group;
  }
  INLINE bool sees(const Problem& p, int step) const { return first + step < end && p.together(batch, position, first + step); }
};

// A warp skips a pair only if none of its threads sees it.
INLINE bool warp_skips(bool seen) { return SEGMENTED && !LISTED && !__any_sync(WHOLE_WARP, seen); }

template <class Visit> INLINE void each_key(const Problem& p, const Query& me, const T* ks, const T* vs, Visit visit) {
#pragma unroll 2
  for (int step = 0, steps = me.steps(); step < steps; step++) {
    const bool seen = me.sees(p, step);
    if (warp_skips(seen)) continue;
    const i64 key = me.visited(step);
    const Key k(ks + p.key_at(p.k_pitch, me.batch, key), me.kv_head);
    const Value v(vs + p.key_at(p.v_pitch, me.batch, key), me.kv_head);
    visit(seen, key, k, v);
  }
}

#if !GRADIENT

KERNEL(THREADS) attention(const T* qs, const T* ks, const T* vs, const W* sinks, T* outs, W* log_sum_exp, Problem p) {
  await_previous_kernel();
  each_place<false>(p, [&](const Place& place) {
    const Query me(p, place);
    const Key q(qs + p.query_at(p.q_pitch, me.batch, me.position), me.head);
    Value out;
    // The sink is a first key without a value. One of ir.EmptyLogSumExp takes no weight, unless the query sees no key.
    W top = sinks ? sinks[me.head] : W(-1e30), sum = 1;
    each_key(p, me, ks, vs, [&](bool seen, i64 key, const Key& k, const Value& v) {
      const W score = p.biased(p.score(q.dot(k)), me.batch, me.head, me.position, key);
      if (!seen) return;
      if (score > top) {
        const W shrink = exp(top - score);
        out.scale(shrink), sum *= shrink, top = score;
      }
      const W weight = exp(score - top);
      out.add(weight, v), sum += weight;
    });
    if (!me.live) return;
    out.scale(1 / sum);
    out.save(outs + me.token, me.head);
    if (threadIdx.x % LANES == 0) log_sum_exp[me.statistic] = top + log(sum);
  });
}

#else

// It also leaves each row's out·dOut in deltas, for the next kernel.
KERNEL(THREADS) query_grad(const T* qs, const T* ks, const T* vs, const T* outs, const W* log_sum_exp, const T* d_outs,
                           W* deltas, T* dqs, Problem p) {
  await_previous_kernel();
  each_place<false>(p, [&](const Place& place) {
    const Query me(p, place);
    const Key q(qs + p.query_at(p.q_pitch, me.batch, me.position), me.head);
    const Value d_out(d_outs + me.token, me.head);
    const W delta = d_out.dot(Value(outs + me.token, me.head)), level = log_sum_exp[me.statistic];
    Key dq;
    each_key(p, me, ks, vs, [&](bool seen, i64 key, const Key& k, const Value& v) {
      const W score = p.score(q.dot(k)), d_weight = d_out.dot(v);
      const W weight = exp(p.biased(score, me.batch, me.head, me.position, key) - level);
      if (seen) dq.add(weight * (d_weight - delta) * p.cap_slope(score), k);
    });
    if (!me.live) return;
    dq.scale(p.scale);
    dq.save(dqs + p.query_at(p.dq_pitch, me.batch, me.position), me.head);
    if (threadIdx.x % LANES == 0) deltas[me.statistic] = delta;
  });
}

KERNEL(THREADS) key_grad(const T* qs, const T* ks, const T* vs, const W* log_sum_exp, const T* d_outs, const W* deltas,
                         T* dks, T* dvs, Problem p) {
  await_previous_kernel();
  each_place<true>(p, [&](const Place& me) {
    const i64 heads = p.kv_heads * p.group;
    const auto token = [&](i64 pitch) { return p.key_at(pitch, me.batch, me.position); };
    const Key k(ks + token(p.k_pitch), me.head);
    const Value v(vs + token(p.v_pitch), me.head);
    const int steps = me.steps();
    Key dk;
    Value dv;
    for (i64 head = me.head * p.group; head < (me.head + 1) * p.group; head++) {
#pragma unroll 2
      for (int step = 0; step < steps; step++) {
        const i64 query = me.visited(step), statistic = (me.batch * heads + head) * p.seq + query;
        const bool seen = me.first + step < me.end && p.together(me.batch, query, me.position);
        if (warp_skips(seen)) continue;
        const Key q(qs + p.query_at(p.q_pitch, me.batch, query), head);
        const Value d_out(d_outs + p.query_at(heads * VALUE_SIZE, me.batch, query), head);
        const W level = log_sum_exp[statistic], delta = deltas[statistic], score = p.score(q.dot(k)), d_weight = d_out.dot(v);
        const W weight = exp(p.biased(score, me.batch, head, query, me.position) - level);
        if (!seen) continue;
        dv.add(weight, d_out);
        dk.add(weight * (d_weight - delta) * p.cap_slope(score), q);
      }
    }
    if (!me.live) return;
    dk.scale(p.scale);
    dk.save(dks + token(p.dk_pitch), me.head);
    dv.save(dvs + token(p.dv_pitch), me.head);
  });
}

#endif
