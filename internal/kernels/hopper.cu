// The instructions of Hopper (sm_90a) that the matmul loop is built from, each as the PTX manual gives it:
// barriers in shared memory, the tensor memory accelerator (TMA), and warpgroup products (wgmma).

constexpr int WARPGROUP = 128; // threads

// A panel is 64 lines of 128 bytes, the unit in which operands are copied and multiplied. The 16-byte
// chunks of a line are swizzled, so that the same chunk of eight lines lies in eight different banks.
constexpr int PANEL_LINES = 64, LINE_BYTES = 128, PANEL_BYTES = PANEL_LINES * LINE_BYTES;

INLINE u32 swizzled(int line, int chunk) { return line * LINE_BYTES + (chunk ^ line % 8) * 16; }

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// elected is true in one thread of a warp. Unlike a test of the lane, it tells the compiler so.
INLINE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
  return chosen;
}

// The blocks of a cluster run at the same time, and can reach each other's shared memory.
INLINE u32 in_block(u32 block, const void* own) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
  return address;
}

INLINE void await_cluster() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }

// A Barrier completes a phase when it has seen its count of arrivals, and all the bytes that they announced.
struct Barrier {
  u64 state;

  INLINE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  INLINE void arrive_in(u32 block) { asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(block, this)) : "memory"); }
  INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // The arrival takes place once all of this thread's calls of copy_chunk have landed.
  INLINE void arrive_after_chunks() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // wait returns once the phase of that parity is complete. On a new barrier, parity 1 counts as complete.
  INLINE void wait(u32 parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// A Ring guards SLOTS buffers that writers fill and readers empty, in turn.
template <int SLOTS> struct Ring {
  Barrier filled[SLOTS], emptied[SLOTS];

  INLINE void init(u32 fills, u32 releases) {
    UNROLLED(slot, SLOTS) filled[slot].init(fills), emptied[slot].init(releases);
  }
};

// A Cursor is one thread's place in a ring, as a writer or as a reader.
template <int SLOTS> struct Cursor {
  Ring<SLOTS>& ring;
  u32 slot = 0, lap = 0;

  INLINE void await_empty() { ring.emptied[slot].wait(lap ^ 1); }
  INLINE void await_filled() { ring.filled[slot].wait(lap); }
  INLINE Barrier& filled() { return ring.filled[slot]; }
  INLINE void advance() {
    if (++slot == SLOTS) slot = 0, lap ^= 1;
  }
  INLINE void release() {
    ring.emptied[slot].arrive();
    advance();
  }
  // One arrival for a whole warp keeps the barrier's traffic out of the inner loop. It goes to each of the
  // cluster's BLOCKS, since they all write into this one's buffers.
  template <int BLOCKS> INLINE void release_as_warp() {
    __syncwarp();
    const u32 lane = threadIdx.x % 32;
    if (lane < BLOCKS) BLOCKS > 1 ? ring.emptied[slot].arrive_in(lane) : ring.emptied[slot].arrive();
    advance();
  }
};

// send writes a word in another block of the cluster, where its four bytes count toward the barrier.
INLINE void send(u32 block, u32& word, u32 value, Barrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               ::"r"(in_block(block, &word)), "r"(value), "r"(in_block(block, &barrier)) : "memory");
}

// The tensor cores and TMA reach shared memory by another path than loads and stores do. This orders the two.
INLINE void fence_async_path() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A TensorMap is the driver's description of a stack of matrices, for TMA.
struct alignas(64) TensorMap { u64 opaque[16]; };

// A Corner is the first element of a panel in such a stack.
struct Corner {
  const TensorMap& map;
  i32 element, line, matrix;
};

// copy_panel starts a copy whose bytes count toward the barrier. What lies outside the stack arrives as zeros.
INLINE void copy_panel(u32 to, Corner from, Barrier& barrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
               ::"r"(to), "l"(&from.map), "r"(from.element), "r"(from.line), "r"(from.matrix), "r"(shared_address(&barrier))
               : "memory");
}

INLINE void prefetch_panel(Corner from) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&from.map), "r"(from.element), "r"(from.line), "r"(from.matrix));
}

// broadcast_panel is copy_panel into each of the cluster's BLOCKS, for one read of the L2 cache.
template <int BLOCKS> INLINE void broadcast_panel(u32 to, Corner from, Barrier& barrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::"r"(to), "l"(&from.map), "r"(from.element), "r"(from.line), "r"(from.matrix), "r"(shared_address(&barrier)),
               "h"(u16((1 << BLOCKS) - 1)) : "memory");
}

// store_fragments writes four 8 × 8 matrices of 16-bit sums. Lane 8i + r gives the address of row r of matrix i.
INLINE void store_fragments(u32 row, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// One wgmma takes a slice of 32 bytes along k, whatever the element type.
constexpr int SLICES = LINE_BYTES / 32;

// describe gives wgmma's descriptor of one slice of adjacent panels. Their lines run along k if ALONG_K,
// and otherwise across it, which only 16-bit elements allow.
template <bool ALONG_K> INLINE u64 describe(u32 panels, int slice) {
  constexpr u64 NEXT_PANEL = PANEL_BYTES / 16, NEXT_EIGHT_LINES = 8 * LINE_BYTES / 16, SWIZZLE_128 = 1;
  // The upper bits of an address name the block within its cluster.
  const u32 start = panels % (1 << 18) / 16 + slice * (ALONG_K ? LINE_BYTES : PANEL_BYTES) / SLICES / 16;
  return SWIZZLE_128 << 62 | NEXT_EIGHT_LINES << 32 | u32(start + ((ALONG_K ? 1 : NEXT_PANEL) << 16));
}

// Sums are a thread's share of a warpgroup's 64 × 256 product. Element 4j + 2h + e is in row
// 16 × warp + 8h + lane / 4, and in column 8j + 2 × (lane % 4) + e.
using Sums = f32[128];

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define TEN(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, " \
                  "%" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define WGMMA(SHAPE_AND_TYPES, TRANSPOSES)                                                           \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %130, 0; wgmma.mma_async.sync.aligned." SHAPE_AND_TYPES " {" \
               TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)  \
               "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, adds, 1, 1" TRANSPOSES "; }" \
               : SUMS_64(0), SUMS_64(64)                                                             \
               : "l"(describe<A_ALONG_K>(a, slice)), "l"(describe<B_ALONG_K>(b, slice)), "r"(u32(adds || slice > 0)), \
                 "n"(int(!A_ALONG_K)), "n"(int(!B_ALONG_K)))

// start_product multiplies the first COUNT slices of one panel at a by those of four at b. It adds to the sums, or else replaces them.
template <class A, class B, bool A_ALONG_K, bool B_ALONG_K, int COUNT> INLINE void start_product(Sums& sums, u32 a, u32 b, bool adds) {
  static_assert(sizeof(A) == 2 || A_ALONG_K && B_ALONG_K);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLLED(slice, COUNT) {
    if constexpr (same<A, bf16>) WGMMA("m64n256k16.f32.bf16.bf16", ", %131, %132");
    else if constexpr (same<A, f16>) WGMMA("m64n256k16.f32.f16.f16", ", %131, %132");
    else if constexpr (same<A, e5m2>) WGMMA("m64n256k32.f32.e5m2.e4m3", "");
    else if constexpr (same<B, e5m2>) WGMMA("m64n256k32.f32.e4m3.e5m2", "");
    else WGMMA("m64n256k32.f32.e4m3.e4m3", "");
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// await_products returns when at most PENDING are still running. It names the sums so that the compiler reads none early.
template <int PENDING> INLINE void await_products(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %128;" : SUMS_64(0), SUMS_64(64) : "n"(PENDING) : "memory");
}
