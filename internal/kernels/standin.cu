// Takes a collective's place when one rank rehearses alone. Like NCCL it holds some multiprocessors
// for the whole time and moves the results through memory, so other kernels slow down as they would.
//
// Parameters: THREADS to a block; MAX_FILLS.

// A Fill repeats or cuts its source to fit. Without a source, each word of 8 bytes is `fixed_bits`,
// with noise in `random_bits`.
struct Fill { u64 from, from_bytes, to, to_bytes, fixed_bits, random_bits; };
struct Fills { Fill at[MAX_FILLS]; };

INLINE u64 now() {
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

template <class Unit> INLINE void tile(const Fill& fill) {
  constexpr int DEPTH = 8;
  const Unit* from = reinterpret_cast<const Unit*>(fill.from);
  Unit* to = reinterpret_cast<Unit*>(fill.to);
  const u64 period = fill.from_bytes / sizeof(Unit), count = fill.to_bytes / sizeof(Unit);
  const u64 step = gridDim.x * THREADS, advance = step % period;
  u64 i = thread_index<u64>(), source = i % period;
  for (; i < count; i += DEPTH * step) {
    Unit units[DEPTH] = {};
    UNROLLED(u, DEPTH) {
      if (i + u * step < count) units[u] = from[source];
      source += advance;
      if (source >= period) source -= period;
    }
    UNROLLED(u, DEPTH) if (i + u * step < count) to[i + u * step] = units[u];
  }
}

INLINE void invent(const Fill& fill) {
  unsigned char* to = reinterpret_cast<unsigned char*>(fill.to);
  for (u64 at = 8 * thread_index<u64>(); at < fill.to_bytes; at += 8 * gridDim.x * THREADS) {
    const u64 word = fill.fixed_bits | (mix(fill.to + at) & fill.random_bits);
    if (fill.to % 8 == 0 && at + 8 <= fill.to_bytes) *reinterpret_cast<u64*>(to + at) = word;
    else for (u64 i = 0; i < 8 && at + i < fill.to_bytes; i++) to[at + i] = word >> 8 * i;
  }
}

KERNEL(THREADS) stand_in(u64 nanoseconds, i32 count, const __grid_constant__ Fills fills) {
  const u64 start = now();
  for (int i = 0; i < count; i++) {
    const Fill fill = fills.at[i];
    const u64 bits = fill.from | fill.from_bytes | fill.to | fill.to_bytes;
    if (fill.from_bytes == 0) invent(fill);
    else if (bits % 16 == 0) tile<uint4>(fill);
    else if (bits % 4 == 0) tile<u32>(fill);
    else tile<unsigned char>(fill);
  }
  if (threadIdx.x == 0) {
    while (now() - start < nanoseconds) {}
  }
  __syncthreads();
}
