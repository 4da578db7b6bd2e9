// How a kernel finds the scale at which its results fit an 8-bit format.

// As integers, magnitudes keep their order, and NaN comes after infinity.
INLINE u32 magnitude_bits(f32 x) { return __float_as_uint(x) & 0x7fffffff; }

// raise_scale raises *scale to the smallest power of two at which the largest magnitude among a block's THREADS fits T.
// A maximum does not depend on the order of the blocks, and since scales are coarse, few blocks need the atomic.
template <class T, int THREADS> INLINE void raise_scale(f32* scale, u32 largest) {
  u32 all[] = {largest};
  across<THREADS>(all, [](u32 a, u32 b) { return max(a, b); });
  if (threadIdx.x != 0) return;
  // The largest number of either format is 1.75 times a power of two. A mantissa past that carries into the exponent.
  constexpr u32 EXPONENT = 0x7f800000, CARRY = (1 << 21) - 1;
  const i32 needed = all[0] >= EXPONENT ? EXPONENT : i32((all[0] + CARRY) & EXPONENT) - ((same<T, e4m3> ? 8 : 15) << 23);
  if (needed > __ldcg(reinterpret_cast<const i32*>(scale))) atomicMax(reinterpret_cast<i32*>(scale), needed);
}
