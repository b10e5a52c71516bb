// Loading and unpacking 16 bytes at a time, four to a word, for formats.cuh.
#pragma once

#include "common.cuh"

// An address in global memory, or with SHARED_WEIGHTS in any. Weights have no one type, and their alignment is a matter of bits.
using Address = uint64_t;

// Where a row of weights has its blocks, and its line of scales if its format keeps those apart.
struct WeightRow {
  Address blocks, scales = 0;
};

template <class T>
DEVICE T read(Address at) {
#ifdef SHARED_WEIGHTS
  return *reinterpret_cast<const T*>(at);
#else
  return *static_cast<const T*>(__cvta_global_to_generic(at));
#endif
}

DEVICE float low_half(uint32_t word) { return __half2float(__ushort_as_half((unsigned short)word)); }
DEVICE float high_half(uint32_t word) { return low_half(word >> 16); }

DEVICE uint32_t bits_of(__half2 h) { return *reinterpret_cast<uint32_t*>(&h); }
DEVICE __half2 halves_of(uint32_t bits) { return *reinterpret_cast<__half2*>(&bits); }

// Unlike the intrinsic, this is something that the compiler computes only once if it recurs.
DEVICE uint32_t funnel_right(uint32_t low, uint32_t high, uint32_t shift) {
  uint32_t bits;
  asm("shf.r.wrap.b32 %0, %1, %2, %3;" : "=r"(bits) : "r"(low), "r"(high), "r"(shift));
  return bits;
}

// Byte i of the result is the one of a and b's eight that nibble i, below 8, selects. With 8
// added, it is that byte's top bit, eight times over.
DEVICE uint32_t permute(uint32_t a, uint32_t b, uint32_t nibbles) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(nibbles));
  return bytes;
}

// Returns 2^23 plus byte i of a word, which is several times cheaper than converting the byte.
DEVICE float byte_plus_2p23(uint32_t word, int i) { return __uint_as_float(permute(word, 0x4b000000, 0x7440 + i)); }

// Returns x, a half, times byte i of a word. This is exact.
DEVICE float times_byte(float x, uint32_t word, int i) { return fmaf(x, byte_plus_2p23(word, i), x * -0x1p23f); }

struct Bytes {
  uint32_t words[4];
};

constexpr bool FOLLOWED = true;

// 16 bytes at base + offset, as loaded. The base is a multiple of ALIGN and the offset one of 16. No
// aligned word is touched that holds none of them, unless four more readable bytes have FOLLOWED.
template <int ALIGN, bool MORE = false>
struct Loaded {
  uint32_t words[5] = {}, shift = 0;

  DEVICE Loaded(Address base, unsigned offset = 0) {
    const Address at = (ALIGN < 4 ? base & ~Address(3) : base) + offset;
    if constexpr (ALIGN == 16) {
      uint4 v = read<uint4>(at);
      words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
    } else if constexpr (ALIGN == 8) {
      uint2 u = read<uint2>(at), v = read<uint2>(at + 8);
      words[0] = u.x, words[1] = u.y, words[2] = v.x, words[3] = v.y;
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++) words[i] = read<uint32_t>(at + 4 * i);
    }
    if constexpr (ALIGN < 4) {
      shift = 8 * (uint32_t)base;
      if (MORE || (uint32_t)base % 4) words[4] = read<uint32_t>(at + 16);
    }
  }

  DEVICE operator Bytes() const {
    Bytes b;
#pragma unroll
    for (int i = 0; i < 4; i++) b.words[i] = ALIGN < 4 ? funnel_right(words[i], words[i + 1], shift) : words[i];
    return b;
  }
};

// The WIDTH bits of each byte from bit `from` on.
template <int WIDTH>
DEVICE Bytes field(Bytes b, int from) {
#pragma unroll
  for (uint32_t& w : b.words) w = w >> from & ((1 << WIDTH) - 1) * 0x01010101u;
  return b;
}

// Adds such a field of `high` to each byte of `low`, at bit AT.
template <int WIDTH, int AT>
DEVICE Bytes with_high_field(Bytes low, Bytes high, int from) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    low.words[i] |= funnel_right(high.words[i], high.words[i], from - AT) & ((1 << WIDTH) - 1) * 0x01010101u << AT;
  return low;
}

// Adds bit i of `bits` to byte i, as its fifth bit.
DEVICE Bytes with_fifth_bits(Bytes low, uint32_t bits) {
#pragma unroll
  for (int i = 0; i < 4; i++) low.words[i] |= (bits >> 4 * i & 15) * 0x02040810u & 0x10101010u;
  return low;
}

// The entries of the table that a word's eight nibbles select.
DEVICE uint2 look_up_eight(uint32_t word, Bytes table) {
  auto four = [&](uint32_t nibbles, uint32_t sides) {
    const uint32_t* t = table.words;
    return permute(permute(t[0], t[1], nibbles), permute(t[2], t[3], nibbles), sides);
  };
  const uint32_t nibbles = word & 0x77777777u, sides = (word >> 1 & 0x44444444u) | 0x32103210u;
  return {four(nibbles, sides), four(nibbles >> 16, sides >> 16)};
}

// Replaces each byte by the entry of the table that its low or its high nibble selects.
DEVICE Bytes look_up(Bytes b, int high, Bytes table) {
#pragma unroll
  for (uint32_t& w : b.words) {
    const uint2 eight = look_up_eight(w, table);
    w = permute(eight.x, eight.y, high ? 0x7531 : 0x6420);
  }
  return b;
}
