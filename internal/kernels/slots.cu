// Gives each token a slot for each rank that holds any of its experts. A block fills one rank's slots. It takes
// 1,024 tokens at a time, a thread for each, and numbers those that go to its rank in their order.
//
// Parameters: K choices to a token.

KERNEL(1024) assign_slots(const u32* choices, i32* places, i32* tokens, i32* sent, i32* counts, u32 n, u32 experts, u32 block) {
  await_previous_kernel();
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_expert = blockIdx.x * experts, first_slot = blockIdx.x * block;
  __shared__ u32 of_warp[32];
  u32 count = 0;
  for (u32 token = threadIdx.x; token - threadIdx.x < n; token += 1024) {
    u32 own[K];
    bool goes = false;
    UNROLLED(j, K) {
      own[j] = token < n ? choices[token * K + j] : ~0u;
      goes |= own[j] - first_expert < experts;
    }
    const u32 going = __ballot_sync(WHOLE_WARP, goes);
    __syncthreads();
    if (lane == 0) of_warp[warp] = __popc(going);
    __syncthreads();
    u32 sums[] = {lane < warp ? of_warp[lane] : 0, of_warp[lane]}; // the earlier warps' tokens, and all
    across<32>(sums, Add());
    const u32 position = count + sums[0] + __popc(going & ((1u << lane) - 1)), slot = first_slot + position;
    const bool seated = goes && position < block;
    count += sums[1];

    if (seated) tokens[slot] = token;
    i32 place = seated ? i32(slot) : -1;
    UNROLLED(j, K) {
      const bool here = own[j] - first_expert < experts;
      if (seated) sent[slot * K + j] = here ? i32(own[j] - first_expert) : -1;
      if (here) {
        places[token * K + j] = place;
        place = -1;
      } else if (blockIdx.x == 0 && token < n && own[j] >= gridDim.x * experts) {
        places[token * K + j] = -1;
      }
    }
  }
  const u32 filled = min(count, block);
  for (u32 i = filled + threadIdx.x; i < block; i += 1024) tokens[first_slot + i] = -1;
  for (u32 i = filled * K + threadIdx.x; i < block * K; i += 1024) sent[first_slot * K + i] = -1;
  if (threadIdx.x == 0) counts[blockIdx.x] = count;
}

// Takes the place of assign_slots in a rehearsal, where a rank receives what it sends. Whatever the router chose, the
// slots carry as many choices as the estimate expects, for experts that are picked at random.
KERNEL(1024) expected_slots(const u32*, i32* places, i32* tokens, i32* sent, i32* counts, u32 n, u32 experts, u32 block, u64 rows) {
  await_previous_kernel();
  const u32 slots = gridDim.x * block, filled = min(slots, n * K), step = gridDim.x * 1024;
  const u32 busy = min(slots, max(filled, u32((rows + K - 1) / K)));
  for (u32 i = thread_index<u32>(); i < n * K; i += step) {
    const u32 slot = i % K * n + i / K;
    places[i] = slot < filled ? i32(slot) : -1;
  }
  for (u32 slot = thread_index<u32>(); slot < slots; slot += step) {
    const u32 chosen = slot < busy ? (slot + 1) * rows / busy - slot * rows / busy : 0;
    tokens[slot] = slot < filled ? i32(slot % n) : -1;
    UNROLLED(j, K) sent[slot * K + j] = j < chosen ? i32(u32(mix(slot * K + j)) % experts) : -1;
  }
  if (threadIdx.x == 0) counts[blockIdx.x] = block;
}
