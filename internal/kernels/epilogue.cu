// The accesses of an epilogue. What it reads and writes passes through the L2 cache once, so it is marked to
// leave first, and the product's factors stay.

struct alignas(16) Chunk { u32 words[4]; };

// load_if gives any value if the pack is not wanted.
template <int N, bool ONCE, class T> INLINE Pack<T, N> load_if(bool wanted, const T* from) {
  if constexpr (ONCE && sizeof(Pack<T, N>) == sizeof(Chunk)) {
    Pack<T, N> pack;
    u32* w = reinterpret_cast<Chunk&>(pack).words;
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from), "r"(u32(wanted)));
    return pack;
  } else {
    return wanted ? load<N>(from) : Pack<T, N>{};
  }
}

template <class T, int N> INLINE void store_if(bool wanted, T* to, const Pack<T, N>& pack) {
  if constexpr (sizeof(pack) == sizeof(Chunk)) {
    const u32* w = reinterpret_cast<const Chunk&>(pack).words;
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted st.global.cs.v4.u32 [%0], {%1, %2, %3, %4}; }"
                 ::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(u32(wanted)));
  } else if (wanted) {
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
  }
}

template <class T> INLINE void prefetch_if(bool wanted, const T* from) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %1, 0; @wanted prefetch.global.L2 [%0]; }" ::"l"(from), "r"(u32(wanted)));
}
