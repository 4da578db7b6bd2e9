// A stable counting sort of a few distinct values, such as the experts that tokens chose. A block
// places the ids of one value; the last takes those out of range. Each warp has a stretch of the ids,
// which it reads once to count and once to place.

KERNEL(1024) sort_ids(const i32* ids, i32* places, i32* sources, i32* ends, u32 count, u32 values) {
  await_previous_kernel();
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, stretch = (count + 1023) / 1024 * 32;
  const u32 first = warp * stretch + lane, end = min(count, (warp + 1) * stretch);
  u32 seen[2] = {}; // ids below the block's value, and equal to it
#pragma unroll 8
  for (u32 i = first; i < end; i += 32) {
    const u32 id = min(u32(ids[i]), values);
    seen[0] += id < blockIdx.x, seen[1] += id == blockIdx.x;
  }
  across<32>(seen, Add());
  __shared__ u32 below[32], equal[32];
  if (lane == 0) below[warp] = seen[0], equal[warp] = seen[1];
  __syncthreads();
  u32 next[] = {below[lane] + (lane < warp ? equal[lane] : 0)};
  across<32>(next, Add());
  constexpr int DEPTH = 8; // loads in flight
  for (u32 start = first; start - lane < end; start += 32 * DEPTH) {
    u32 loaded[DEPTH];
    UNROLLED(u, DEPTH) loaded[u] = start + 32 * u < end ? min(u32(ids[start + 32 * u]), values) : ~0u;
    UNROLLED(u, DEPTH) {
      const bool own = loaded[u] == blockIdx.x;
      const u32 i = start + 32 * u, owners = __ballot_sync(WHOLE_WARP, own), place = next[0] + __popc(owners & ((1u << lane) - 1));
      if (own) places[i] = place, sources[place] = i;
      next[0] += __popc(owners);
    }
  }
  if (threadIdx.x == 1023 && blockIdx.x < values) ends[blockIdx.x] = next[0];
}
