// The functions that the elementwise table names and CUDA lacks. All rest on one sigmoid, which in f32
// takes two special-function instructions, so that activations stay bound by memory.

#if QUICK_SIGMOID && __CUDA_ARCH__ >= 750
// A matmul's epilogue has few warps for its arithmetic. This form takes half as much, and is off by at most 2^-12.
INLINE f32 sigmoid(f32 x) {
  f32 centred;
  asm("tanh.approx.f32 %0, %1;" : "=f"(centred) : "f"(0.5f * x));
  return 0.5f * centred + 0.5f;
}
#else
INLINE f32 sigmoid(f32 x) {
  f32 reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1 + quick_exp(-x)));
  return reciprocal;
}
#endif
INLINE f64 sigmoid(f64 x) { return 1 / (1 + exp(-x)); }

template <class T> INLINE T silu_slope(T x) {
  const T s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

constexpr f64 GELU_LINEAR = 2 * 0.7978845608028654, GELU_CUBIC = GELU_LINEAR * 0.044715;

template <class T> INLINE T gelu_gate(T x) { return sigmoid(x * (T(GELU_LINEAR) + T(GELU_CUBIC) * (x * x))); }

template <class T> INLINE T gelu(T x) { return x * gelu_gate(x); }

template <class T> INLINE T gelu_slope(T x) {
  const T s = gelu_gate(x), y = x * s; // y is gelu(x), which may be wanted too
  return s + (y - y * s) * (T(GELU_LINEAR) + T(3 * GELU_CUBIC) * (x * x));
}
