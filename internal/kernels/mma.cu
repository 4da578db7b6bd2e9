// The tensor-core instruction of Ampere and later, and the copies that feed it.
// The PTX manual shows which lane holds which elements.
//
// Parameters: T and B, the types of a and b.

#define MULTIPLY(K, TYPES)                                                                                     \
  asm("mma.sync.aligned.m16n8k" #K ".row.col.f32." TYPES ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "           \
      "{%8, %9}, {%0, %1, %2, %3};"                                                                            \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(low), "r"(high))

// multiply adds a [16, k] times b [k, 8] to c, where k takes 32 bytes. low and high are the two halves of b's rows.
INLINE void multiply(f32 (&c)[4], const u32 (&a)[4], u32 low, u32 high) {
  if constexpr (same<T, bf16>) MULTIPLY(16, "bf16.bf16");
  else if constexpr (same<T, f16>) MULTIPLY(16, "f16.f16");
  else if constexpr (same<T, e5m2>) MULTIPLY(32, "e5m2.e4m3");
  else if constexpr (same<B, e5m2>) MULTIPLY(32, "e4m3.e5m2");
  else MULTIPLY(32, "e4m3.e4m3");
}

// Calls of copy_chunk are awaited in groups.
INLINE void end_group_of_copies() { asm volatile("cp.async.commit_group;"); }

// await_copies returns when at most PENDING of this thread's groups are still on their way.
template <int PENDING> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// load_fragments reads four 8 × 8 matrices from shared memory. Lane 8i + r gives the address of row r of matrix i.
template <bool TRANSPOSED> INLINE void load_fragments(u32 (&r)[4], u32 row) {
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row));
  }
}
