// What our attention kernels share: which keys a query sees, and how it scores them.
//
// Parameters: T; SIZE of a query or key, and VALUE_SIZE; CAUSAL, CAPPED, SEGMENTED and BIASED; GRADIENT, for the backward pass.

using W = Wide<T>;

// A Leftover is a query with the keys that it may see, or a key with the queries that may see it.
struct Leftover { int position, first, end; };

// Query i stands at key position first + i. The pitches are the elements from one token to the next;
// other tensors are dense.
struct Problem {
  i64 seq, keys, first, window, chunk, kv_heads, group;
  f64 scale, cap;
  const int *query_segments, *key_segments;
  const W* bias;
  i64 bias_batch_stride, bias_head_stride, bias_group_stride;
  i64 blocks; // for each sequence
  const int* leftover_counts;
  const Leftover* leftovers;
  i64 q_pitch, k_pitch, v_pitch, dq_pitch, dk_pitch, dv_pitch;
  INLINE i64 query_at(i64 pitch, i64 batch, i64 query) const { return (batch * seq + query) * pitch; }
  INLINE i64 key_at(i64 pitch, i64 batch, i64 key) const { return (batch * keys + key) * pitch; }

  // The first key that a query's position lets it see, and the end of the queries that may see a key.
  INLINE i64 first_key(i64 query) const { return CAUSAL ? max(first + query - window + 1, (first + query) / chunk * chunk) : 0; }
  INLINE i64 end_key(i64 query) const { return CAUSAL ? min(keys, first + query + 1) : keys; }
  INLINE i64 first_query(i64 key) const { return CAUSAL ? max(key - first, i64(0)) : 0; }
  INLINE i64 end_query(i64 key) const { return CAUSAL ? min(seq, min(key + window, (key / chunk + 1) * chunk) - first) : seq; }
  INLINE bool together(i64 batch, i64 query, i64 key) const {
    if (!SEGMENTED) return true;
    const int own = query_segments[batch * seq + query];
    return own >= 0 && own == key_segments[batch * keys + key];
  }

  INLINE W score(W product) const { return CAPPED ? W(cap) * tanh(product * W(scale / cap)) : product * W(scale); }
  INLINE W cap_slope(W score) const { return CAPPED ? 1 - score * score * W(1 / (cap * cap)) : 1; }
  INLINE W biased(W score, i64 batch, i64 head, i64 query, i64 key) const {
    if (!BIASED) return score;
    return score + bias[batch * bias_batch_stride + head / group * bias_head_stride + head % group * bias_group_stride + query * keys + key];
  }
};
