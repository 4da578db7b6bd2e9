// A ScaleSearch raises a scale in memory to the smallest power of two at which all that a kernel shows it fits the
// 8-bit format T. A maximum does not depend on the order of the blocks.
template <class T> struct ScaleSearch {
  i32* scale;
  i32 known;  // Scales are coarse, so few blocks find one above this and need the atomic.
  u32 largest = 0;

  INLINE ScaleSearch(f32* in_memory) : scale(reinterpret_cast<i32*>(in_memory)), known(__ldcg(scale)) {}

  // As integers, magnitudes keep their order, and NaN comes after infinity.
  template <int N> INLINE void see(const f32 (&values)[N]) {
    UNROLLED(i, N) largest = max(largest, __float_as_uint(values[i]) & 0x7fffffff);
  }

  // Every one of the block's THREADS must call finish.
  template <int THREADS> INLINE void finish() const {
    u32 all[] = {largest};
    across<THREADS>(all, [](u32 a, u32 b) { return max(a, b); });
    // The largest number of either format is 1.75 times a power of two. A mantissa past that carries into the exponent.
    constexpr u32 EXPONENT = 0x7f800000, CARRY = (1 << 21) - 1;
    const i32 needed = all[0] >= EXPONENT ? EXPONENT : i32((all[0] + CARRY) & EXPONENT) - ((same<T, e4m3> ? 8 : 15) << 23);
    if (threadIdx.x == 0 && needed > known) atomicMax(scale, needed);
  }
};

// This serves a kernel that is asked for no scale.
template <> struct ScaleSearch<void> {
  INLINE ScaleSearch(f32*) {}
  template <class Values> INLINE void see(const Values&) {}
  template <int THREADS> INLINE void finish() const {}
};
