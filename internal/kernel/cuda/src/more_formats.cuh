// The formats that only a module's second build has: those with codebooks, the ternary ones, NVFP4,
// FP8, and those with scales apart. Package quant documents the layouts.
#pragma once

#include <type_traits>

#include "blocks.cuh"

// A word of a codebook is four levels, or eight nibbles that each pick one of a few levels. In shared
// memory, it has so many COPIES side by side.
#define CODEBOOK(Name, COPIES_, ...)                                      \
  __device__ __align__(16) const uint32_t Name##_words[] = {__VA_ARGS__}; \
  struct Name {                                                           \
    static constexpr int BYTES = sizeof(Name##_words), COPIES = COPIES_;  \
    static DEVICE const uint32_t* words() { return Name##_words; }        \
  };
#include "codebooks.cuh"  // which generate writes
#undef CODEBOOK

#ifdef SHARED_CODEBOOK
// Shared memory serves scattered reads faster than the cache does.
__shared__ uint4 staged_codebook[1024];

// Copies the block's codebook, if it has one. A barrier must follow.
template <class Codebook>
DEVICE void stage_codebook() {
  if constexpr (!std::is_void_v<Codebook>) {
    static_assert(Codebook::BYTES * Codebook::COPIES <= sizeof(staged_codebook));
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < Codebook::BYTES * Codebook::COPIES / 16; i += blockDim.x) {
      if constexpr (Codebook::COPIES == 1) {
        staged_codebook[i] = reinterpret_cast<const uint4*>(Codebook::words())[i];
      } else {
        const uint32_t word = Codebook::words()[i / (Codebook::COPIES / 4)];
        staged_codebook[i] = {word, word, word, word};
      }
    }
  }
}
#endif

template <int BYTES, class Codebook_, bool SPLIT_>
struct Coded : Blocks<256, BYTES, 1, 0> {
  using Codebook = Codebook_;
  static constexpr bool SPLIT = SPLIT_;

#ifdef SHARED_CODEBOOK
  static constexpr unsigned COPIES = Codebook::COPIES;
  static DEVICE const uint32_t* book() { return reinterpret_cast<const uint32_t*>(staged_codebook); }
#else
  static constexpr unsigned COPIES = 1;
  static DEVICE const uint32_t* book() { return Codebook::words(); }
#endif

  static DEVICE uint32_t entry(unsigned i) { return book()[i]; }

  // Where the lane's copy of a word lies. With 16 copies, no more than two lanes meet in a bank.
  static DEVICE unsigned own_copy() { return threadIdx.x % COPIES * 4; }

  // What lies so many bytes into the copies of the word that byte i of `numbers` names. A dot product
  // picks that byte, scales it and adds it in one step.
  template <class T>
  static DEVICE T copied(uint32_t numbers, int i, unsigned bytes) {
    return *reinterpret_cast<const T*>(reinterpret_cast<const char*>(book()) + __dp4a(numbers, 4 * COPIES << 8 * i, bytes));
  }
};

// WORDS words at an even address, as loaded.
template <int WORDS>
struct Words {
  uint32_t words[WORDS + 1] = {}, shift;

  // The address is base + offset, where the offset is a multiple of 4.
  DEVICE Words(Address base, unsigned offset) : shift(8 * base) {
    const Address at = (base & ~Address(3)) + offset;
#pragma unroll
    for (int i = 0; i < WORDS; i++) words[i] = read<uint32_t>(at + 4 * i);
    if ((uint32_t)base % 4) words[WORDS] = read<uint32_t>(at + 4 * WORDS);
  }

  DEVICE uint32_t word(int i = 0) const { return funnel_right(words[i], words[i + 1], shift); }
  DEVICE uint32_t byte(int i) const { return permute(word(i / 4), 0, 0x4440 + i % 4); }
};

// Run h of a slice whose j-th eight levels are eight(j).
template <class Levels>
DEVICE Bytes by_eights(int h, Levels eight) {
  const uint2 a = h ? eight(2) : eight(0), b = h ? eight(3) : eight(1);
  return {{a.x, a.y, b.x, b.y}};
}

// The bytes of a and b that eight nibbles select.
DEVICE uint2 pick(uint32_t a, uint32_t b, uint32_t nibbles) { return {permute(a, b, nibbles), permute(a, b, nibbles >> 16)}; }

// Moves bit i of a byte to bit 2 of nibble i, where it selects the second word of a permutation.
DEVICE uint32_t sides(uint32_t byte) { return ((byte * 0x1001 & 0x000f000f) * 0x41 & 0x03030303) * 36 & 0x44444444; }

// The low seven bits, under an eighth that makes their count even.
DEVICE uint32_t even_signs(uint32_t bits) { return ((bits & 127) + 128 * __popc(bits & 127)) & 255; }

// Negates four positive bytes.
DEVICE uint32_t negated(uint32_t levels) { return 0x01010100 - levels; }

DEVICE uint2 iq1_levels(uint32_t entry, bool down) { return pick(down ? 0x07fff7 : 0x0901f9, 0, entry); }  // -8, 0, 8, nudged

DEVICE uint2 iq2_levels(uint32_t entry, uint32_t signs) {
  constexpr uint32_t LEVELS = 0x012b1908;  // 8, 25, 43
  return pick(LEVELS, negated(LEVELS), entry | sides(signs));
}

// A product with this has bit i of seven at the top of byte i, for the first four.
constexpr uint32_t TO_TOPS = 0x10204080;

// All ones in each byte whose top bit is set.
DEVICE uint32_t where_top(uint32_t bytes) { return permute(bytes, 0, 0xba98); }

// Returns (2 * factor + 1) * unit times a half. This is exact.
DEVICE float odd_times(uint32_t factor, float unit, uint32_t half) {
  return fmaf(__uint_as_float(0x4b000000 | factor) - 0x1p23f, 2 * unit, unit) * low_half(half);
}

struct IQ1_S : Coded<50, IQ1_S_Codebook, false> {
  uint32_t scale, rest;
  Words<1> entries;
  DEVICE IQ1_S(Address b, int s) : scale(read<uint16_t>(b)), rest(read<uint16_t>(b + 34 + 2 * s)), entries(b + 2, 4 * s) {}
  DEVICE Run run(int, int h) const {
    auto eight = [&](int j) { return iq1_levels(entry(entries.byte(j) | (rest >> 3 * j & 7) << 8), rest >> 15); };
    return {by_eights(h, eight), odd_times(rest >> 12 & 7, 0.125f, scale)};
  }
};

struct IQ1_M : Coded<56, IQ1_S_Codebook, true> {
  uint32_t entries, rest;
  uint2 tail;
  DEVICE IQ1_M(Address b, int s) : entries(read<uint32_t>(b + 4 * s)), rest(read<uint16_t>(b + 32 + 2 * s)), tail(read<uint2>(b + 48)) {}
  DEVICE Run run(int s, int h) const {
    auto eight = [&](int j) { return iq1_levels(entry(permute(entries, 0, 0x4440 + j) | (rest >> 4 * j & 7) << 8), rest >> 4 * j & 8); };
    const uint32_t tops = permute(tail.x, tail.y, 0x7531), scale = permute((tops >> 4 & 0x000f000f) | (tops >> 8 & 0x00f000f0), 0, 0x4420);
    const uint32_t factors = (s & 4 ? tail.y : tail.x) >> ((s & 2) * 8 + s % 2 * 6);
    return {by_eights(h, eight), odd_times(factors >> 3 * h & 7, 0.125f, scale)};
  }
};

struct IQ2_XXS : Coded<66, IQ2_XXS_Codebook, false> {
  uint32_t scale;
  Words<2> group;
  DEVICE IQ2_XXS(Address b, int s) : scale(read<uint16_t>(b)), group(b + 2, 8 * s) {}
  DEVICE Run run(int, int h) const {
    auto eight = [&](int j) { return iq2_levels(entry(group.byte(j)), even_signs(group.word(1) >> 7 * j)); };
    return {by_eights(h, eight), odd_times(group.word(1) >> 28, 0.125f, scale)};
  }
};

struct IQ2_XS : Coded<74, IQ2_XS_Codebook, true> {
  uint32_t scale, factors;
  Words<2> group;
  DEVICE IQ2_XS(Address b, int s) : scale(read<uint16_t>(b)), factors(read<uint8_t>(b + 66 + s)), group(b + 2, 8 * s) {}
  DEVICE Run run(int, int h) const {
    auto eight = [&](int j) {
      const uint32_t both = group.word(j / 2) >> j % 2 * 16;
      return iq2_levels(entry(both & 511), even_signs(both >> 9));
    };
    return {by_eights(h, eight), odd_times(factors >> 4 * h & 15, 0.125f, scale)};
  }
};

struct IQ2_S : Coded<82, IQ2_S_Codebook, true> {
  uint32_t scale, tops, factors;
  Words<1> entries, signs;
  DEVICE IQ2_S(Address b, int s)
      : scale(read<uint16_t>(b)), tops(read<uint8_t>(b + 66 + s)), factors(read<uint8_t>(b + 74 + s)), entries(b + 2, 4 * s), signs(b + 2, 32 + 4 * s) {}
  DEVICE Run run(int, int h) const {
    auto eight = [&](int j) { return iq2_levels(entry(entries.byte(j) | (tops >> 2 * j & 3) << 8), signs.byte(j)); };
    return {by_eights(h, eight), odd_times(factors >> 4 * h & 15, 0.125f, scale)};
  }
};

struct IQ3_XXS : Coded<98, IQ3_XXS_Codebook, false> {
  uint32_t scale;
  Words<2> entries;
  Words<1> rest;
  DEVICE IQ3_XXS(Address b, int s) : scale(read<uint16_t>(b)), entries(b + 2, 8 * s), rest(b + 2, 64 + 4 * s) {}
  DEVICE Run run(int, int h) const {
    auto four = [&](int k, uint32_t tops) {
      const uint32_t sizes = copied<uint32_t>(entries.word(k / 4), k % 4, own_copy()), negative = where_top(tops);
      return (negated(sizes) & negative) | (sizes & ~negative);
    };
    auto eight = [&](int j) {
      const uint32_t signs = rest.word() >> 7 * j & 127;
      return uint2{four(2 * j, signs * TO_TOPS), four(2 * j + 1, signs * (TO_TOPS >> 4) + (__popc(signs) << 31))};
    };
    return {by_eights(h, eight), odd_times(rest.word() >> 28, 0.25f, scale)};
  }
};

struct IQ3_S : Coded<110, IQ3_S_Codebook, false> {
  uint32_t scale, tops, factors;
  Words<2> entries;
  Words<1> signs;
  DEVICE IQ3_S(Address b, int s)
      : scale(read<uint16_t>(b)), tops(read<uint8_t>(b + 66 + s)), factors(read<uint8_t>(b + 106 + s / 2)), entries(b + 2, 8 * s), signs(b + 2, 72 + 4 * s) {}

  // The nibbles of the entry that has byte i of each argument. Word n of the codebook has entries n and n + 256.
  static DEVICE uint32_t nibbles(uint32_t lows, uint32_t tops, int i) {
    return copied<uint16_t>(lows, i, __dp4a(tops, 2u << 8 * i, own_copy()));
  }

  DEVICE Run run(int s, int h) const {
    const uint32_t top_bytes = (tops >> 4 * h & 15) * 0x00204081 & 0x01010101;
    Bytes levels;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint32_t four_signs = __dp4a(signs.word() >> i % 2 * 4 & 0x0f0f0f0f, 1u << 8 * (2 * h + i / 2), 0u);
      const uint32_t negative = where_top(four_signs * TO_TOPS);
      const uint32_t sizes = permute(0x07050301, 0x0f0d0b09, nibbles(h ? entries.word(1) : entries.word(0), top_bytes, i));
      levels.words[i] = sizes ^ (negative & 0xfefefefe);  // which negates an odd byte
    }
    return {levels, odd_times(factors >> s % 2 * 4 & 15, 1, scale)};
  }
};

struct Q1_0 : Blocks<128, 18, 1, 0> {
  uint32_t scale;
  Words<1> signs;
  DEVICE Q1_0(Address b, int s) : scale(read<uint16_t>(b)), signs(b + 2, 4 * s) {}
  DEVICE Run run(int, int h) const {
    return {by_eights(h, [&](int j) { return pick(0xff, 1, sides(signs.byte(j))); }), low_half(scale)};
  }
};

struct Q2_0 : Blocks<64, 18, 1, 1> {
  uint32_t scale;
  Words<2> crumbs;
  DEVICE Q2_0(Address b, int s) : scale(read<uint16_t>(b)), crumbs(b + 2, 8 * s) {}
  DEVICE Run run(int, int h) const {
    auto four = [&](int k) { return (crumbs.byte(k) * 0x1001 & 0x000f000f) * 0x41 & 0x03030303; };
    return {by_eights(h, [&](int j) { return uint2{four(2 * j), four(2 * j + 1)}; }), low_half(scale)};
  }
};

struct TQ1_0 : Blocks<256, 54, 1, 1> {
  Loaded<2, FOLLOWED> first, second;
  Words<1> last;  // the digits of the last run
  uint32_t scale;
  DEVICE TQ1_0(Address b, int s) : first(b, s < 5 ? 0 : 32), second(b, s < 5 ? 16 : 32), last(b, 48), scale(read<uint16_t>(b + 52)) {}

  // Ternary digit n of each byte.
  static DEVICE uint32_t digits(uint32_t fractions, int n) {
    const uint32_t power = permute(0x1b090301, 81, 0x7770 + n);
    auto two = [&](uint32_t bytes) { return ((bytes & 0x00ff00ff) * power & 0x00ff00ff) * 3; };
    return permute(two(fractions), two(fractions >> 8), 0x7351);
  }

  DEVICE Run run(int s, int h) const {
    Bytes levels = h ? Bytes(second) : Bytes(first);
    const int n = s < 5 ? s : 2 * s + h - 10;
#pragma unroll
    for (int i = 0; i < 4; i++) levels.words[i] = digits(n == 5 ? last.word() : levels.words[i], n == 5 ? i : n);
    return {levels, low_half(scale)};
  }
};

struct TQ2_0 : Blocks<256, 66, 2, 1> {
  Loaded<2> pairs;
  uint32_t scale;
  DEVICE TQ2_0(Address b, int s) : pairs(b, s / 4 * 32 + s % 2 * 16), scale(read<uint16_t>(b + 64)) {}
  DEVICE Run run(int s, int h) const { return {field<2>(pairs, (s & 2) * 2 + 2 * h), low_half(scale)}; }
};

struct NVFP4 : Blocks<64, 36, 1, 0> {
  static constexpr bool SPLIT = true;
  uint32_t scales;
  Loaded<4> nibbles;
  DEVICE NVFP4(Address b, int s) : scales(read<uint16_t>(b + 2 * s)), nibbles(b + 4 + 16 * s) {}
  DEVICE Run run(int, int h) const {
    const Bytes low = look_up(nibbles, 0, fp4_levels()), high = look_up(nibbles, 1, fp4_levels());
    const uint32_t code = scales >> 8 * h & 127;
    return {h ? Bytes{{low.words[2], low.words[3], high.words[2], high.words[3]}} : Bytes{{low.words[0], low.words[1], high.words[0], high.words[1]}},
            code == 127 ? 0 : low_half(code << 7) * 128};
  }
};

struct NVFP4_APART : NVFP4 {
  static constexpr bool APART = true;
  float factor;
  DEVICE NVFP4_APART(WeightRow b, int s) : NVFP4(b.blocks, s), factor(read<float>(b.scales)) {}
  DEVICE Run run(int s, int h) const {
    const Run bare = NVFP4::run(s, h);
    return {bare.levels, factor * bare.scale};
  }
};

struct NVFP4_SCALED : NVFP4_APART {
  static constexpr bool APART = false;
  static constexpr int BYTES = 4 + NVFP4::BYTES;
  DEVICE NVFP4_SCALED(Address b, int s) : NVFP4_APART({b + 4, b}, s) {}
};

struct MXFP4_APART : Blocks<32, 16, 1, 0> {
  static constexpr bool APART = true;
  static constexpr int SCALE_STEP = 1;
  uint32_t exponent;
  Loaded<16> nibbles;
  DEVICE MXFP4_APART(WeightRow b, int) : exponent(read<uint8_t>(b.scales)), nibbles(b.blocks) {}
  DEVICE Run run(int, int h) const {
    return {by_eights(h, [&](int j) { return look_up_eight(nibbles.words[j], fp4_levels()); }), fp4_scale(exponent)};
  }
};

struct F8_E4M3 : Blocks<32, 32, 1, 0> {
  static constexpr bool WIDE = true;
  Loaded<16> first, second;
  DEVICE F8_E4M3(Address b, int) : first(b), second(b, 16) {}
  DEVICE Run run(int, int h) const { return {h ? Bytes(second) : Bytes(first), 0x1p-9f}; }
};

struct F8_APART : Blocks<128, 128, 1, 0> {
  static constexpr bool WIDE = true, APART = true;
  static constexpr int SCALE_STEP = 4;
  float scale;
  F8_E4M3 codes;
  DEVICE F8_APART(WeightRow b, int s) : scale(read<float>(b.scales)), codes(b.blocks + SLICE * s, 0) {}
  DEVICE Run run(int, int h) const { return {codes.run(0, h).levels, scale * 0x1p-9f}; }
};

// Its codes are aligned only to words, and a load for each would keep the cache busier than memory. So a
// slice is loaded as the 48 aligned bytes around it, and its words are picked from those.
struct F8_BLOCK : Blocks<128, 132, 1, 0> {
  static constexpr bool WIDE = true;
  float scale;
  uint32_t address;
  Loaded<16> around[3];
  DEVICE F8_BLOCK(Address b, int s)
      : scale(read<float>(b)), address(b), around{{b & ~15ull, 32u * s}, {b & ~15ull, 32u * s + 16}, {b & ~15ull, 32u * s + 32}} {}
  DEVICE Run run(int, int h) const {
    auto loaded = [&](int i) { return around[i / 4].words[i % 4]; };
    auto nearer = [&](int i) { return address & 8 ? loaded(i + 2) : loaded(i); };
    auto word = [&](int i) { return address & 4 ? nearer(i + 2) : nearer(i + 1); };
    auto four = [&](int i) { return Bytes{{word(i), word(i + 1), word(i + 2), word(i + 3)}}; };
    return {h ? four(4) : four(0), scale * 0x1p-9f};
  }
};
