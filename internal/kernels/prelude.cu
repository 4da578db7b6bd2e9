// What every kernel starts with: element types, vector accesses and reductions across threads. It
// stands in for CUDA's headers, which a machine that has the libraries may lack.

using i32 = int;
using i64 = long long;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct bf16 { u16 bits; };
struct f16 { u16 bits; };
struct e4m3 { unsigned char bits; };
struct e5m2 { unsigned char bits; };

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define INLINE __device__ __forceinline__
#define UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

constexpr u32 WHOLE_WARP = 0xffffffff;

// A kernel that opens with this can be launched while the one before it still runs, which hides the
// gap between them. Many of a step's kernels are shorter than that gap.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_float = same<T, f32> || same<T, f64>;
template <class T> constexpr bool is_float8 = same<T, e4m3> || same<T, e5m2>;

// Wide<T> is the type in which T is computed.
template <class T> struct Widened { using Type = T; };
template <> struct Widened<bf16> { using Type = f32; };
template <> struct Widened<f16> { using Type = f32; };
template <> struct Widened<e4m3> { using Type = f32; };
template <> struct Widened<e5m2> { using Type = f32; };
template <class T> using Wide = typename Widened<T>::Type;

template <class T> INLINE T widen(T x) { return x; }
INLINE f32 widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// The hardware converts 8-bit floats in pairs, from compute capability 8.9 on.
template <class T> INLINE f32 widen_float8(u16 pair, bool high) {
  u32 halves;
  if constexpr (same<T, e4m3>) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return widen(f16{u16(high ? halves >> 16 : halves)});
}
INLINE f32 widen(e4m3 x) { return widen_float8<e4m3>(x.bits, false); }
INLINE f32 widen(e5m2 x) { return widen_float8<e5m2>(x.bits, false); }

template <class T> INLINE u16 narrow_float8(f32 low, f32 high) {
  u16 pair;
  if constexpr (same<T, e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// narrow rounds to the nearest float. To 8 bits, and from a float to an integer, it saturates. NaN gives the integer 0.
template <class T, class From> INLINE T narrow(From x) {
  if constexpr (same<T, bf16>) {
    u32 bits = __float_as_uint(f32(x));
    return {u16(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (same<T, f16>) {
    f16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(f32(x)));
    return half;
  } else if constexpr (is_float8<T>) {
    return {(unsigned char)narrow_float8<T>(f32(x), 0)};
  } else if constexpr (same<T, i32> && is_float<From>) {
    return x != x ? 0 : same<From, f32> ? __float2int_rz(x) : __double2int_rz(x);
  } else if constexpr (same<T, i64> && is_float<From>) {
    return x != x ? 0 : same<From, f32> ? __float2ll_rz(x) : __double2ll_rz(x);
  } else {
    return T(x);
  }
}

template <class T> INLINE u32 narrow_pair(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return narrow<T>(low).bits | u32(narrow<T>(high).bits) << 16;
#endif
}

// A Pack is N adjacent elements that move in accesses of up to 16 bytes.
template <class T, int N, int PER_WORD = sizeof(T) == 2 && N % 2 == 0 ? 2 : is_float8<T> && N % 4 == 0 ? 4 : 0>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T items[N];
  INLINE Wide<T> operator[](int i) const { return widen(items[i]); }
  template <class From> INLINE void fill(const From (&values)[N]) { UNROLLED(i, N) items[i] = narrow<T>(values[i]); }
};

// 16-bit elements stay two to a register.
template <class T, int N> struct alignas(2 * N) Pack<T, N, 2> {
  u32 pairs[N / 2];
  INLINE f32 operator[](int i) const {
    u32 pair = pairs[i / 2];
    if constexpr (same<T, bf16>) return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    else return widen(T{u16(i % 2 ? pair >> 16 : pair)});
  }
  INLINE void fill(const f32 (&values)[N]) {
    UNROLLED(i, N / 2) pairs[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
  }
};

// 8-bit floats stay four to a register.
template <class T, int N> struct alignas(N) Pack<T, N, 4> {
  u32 words[N / 4];
  INLINE f32 operator[](int i) const { return widen_float8<T>(u16(words[i / 4] >> i % 4 / 2 * 16), i % 2); }
  INLINE void fill(const f32 (&values)[N]) {
    UNROLLED(i, N / 4) {
      words[i] = narrow_float8<T>(values[4 * i], values[4 * i + 1]) | u32(narrow_float8<T>(values[4 * i + 2], values[4 * i + 3])) << 16;
    }
  }
};

template <int N, class T> INLINE Pack<T, N> load(const T* from) { return *reinterpret_cast<const Pack<T, N>*>(from); }

template <class T, class From, int N> INLINE void store(T* to, const From (&values)[N]) {
  Pack<T, N> pack;
  pack.fill(values);
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// each_pack calls use(i, the pack at from + i) for i = first, first + step, ... below end. It keeps
// several loads in flight, which a loop that also stores would not.
template <int N, class T, class I, class Use> INLINE void each_pack(const T* from, I first, I end, I step, Use use) {
  constexpr int DEPTH = 4;
  I i = first;
  for (; i + (DEPTH - 1) * step < end; i += DEPTH * step) {
    Pack<T, N> packs[DEPTH];
    UNROLLED(u, DEPTH) packs[u] = load<N>(from + (i + u * step));
    UNROLLED(u, DEPTH) use(i + u * step, packs[u]);
  }
#pragma unroll 1
  for (; i < end; i += step) use(i, load<N>(from + i));
}

// copy_chunk starts a copy of 16 bytes to shared memory, or of zeros if they are not wanted. It then reads nothing.
// It needs Ampere or later.
INLINE void copy_chunk(u32 to, const void* from, bool wanted) {
  asm volatile("{ .reg .pred blank; setp.eq.b32 blank, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, blank; }"
               ::"r"(to), "l"(from), "r"(u32(wanted)) : "memory");
}

template <class I> INLINE I thread_index() { return I(blockIdx.x) * blockDim.x + threadIdx.x; }

struct Add {
  template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};

// across combines each value over a group of LANES adjacent threads, in a fixed order, and gives all
// of them the results. LANES is a power of two. Every thread of the block must call it.
template <int LANES, class T, int N, class Combine> INLINE void across(T (&values)[N], Combine combine) {
#pragma unroll
  for (int distance = (LANES < 32 ? LANES : 32) / 2; distance > 0; distance /= 2) {
    UNROLLED(n, N) values[n] = combine(values[n], __shfl_xor_sync(WHOLE_WARP, values[n], distance));
  }
  if constexpr (LANES > 32) {
    __shared__ T of_warp[N][32];
    const int first = threadIdx.x / LANES * (LANES / 32);
    __syncthreads();
    if (threadIdx.x % 32 == 0) UNROLLED(n, N) of_warp[n][threadIdx.x / 32] = values[n];
    __syncthreads();
    UNROLLED(n, N) {
      values[n] = of_warp[n][first];
      UNROLLED(w, LANES / 32 - 1) values[n] = combine(values[n], of_warp[n][first + 1 + w]);
    }
  }
}

template <class T> INLINE T infinity() { return __uint_as_float(0x7f800000); }

// The hardware's exponential is good to a few units in the last place, and the library's is slow
// enough to keep a pass over 16-bit data from reaching memory speed.
INLINE f32 quick_exp2(f32 x) {
  f32 power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}
constexpr f32 LOG2_E = 1.4426950408889634f;
INLINE f32 quick_exp(f32 x) { return quick_exp2(x * LOG2_E); }
INLINE f64 quick_exp(f64 x) { return exp(x); }

INLINE u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}
