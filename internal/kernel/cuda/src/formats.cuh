// The weight formats. Adding one takes a struct here or in more_formats.cuh, and a line in with_format.
#pragma once

#include "blocks.cuh"
#ifdef ALL_FORMATS
#include "more_formats.cuh"
#endif

// A block of one slice that starts with a scale and ends with its nibbles.
template <int BYTES, int ZERO>
struct ScaledNibbles : Blocks<32, BYTES, 1, ZERO> {
  uint32_t scale;
  Loaded<2> nibbles;
  DEVICE ScaledNibbles(Address b, int) : scale(read<uint16_t>(b)), nibbles(b + BYTES - 16) {}
};

struct Q4_0 : ScaledNibbles<18, 8> {
  using ScaledNibbles::ScaledNibbles;
  DEVICE Run run(int, int h) const { return {field<4>(nibbles, 4 * h), low_half(scale)}; }
};

struct Q5_0 : ScaledNibbles<22, 16> {
  uint32_t first_fifths, second_fifths;
  DEVICE Q5_0(Address b, int s)
      : ScaledNibbles(b, s), first_fifths(read<uint16_t>(b + 2)), second_fifths(read<uint16_t>(b + 4)) {}
  DEVICE Run run(int, int h) const {
    return {with_fifth_bits(field<4>(nibbles, 4 * h), h ? second_fifths : first_fifths), low_half(scale)};
  }
};

// -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
DEVICE Bytes nonlinear_levels() { return {{0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535}}; }

struct IQ4_NL : ScaledNibbles<18, 0> {
  using ScaledNibbles::ScaledNibbles;
  DEVICE Run run(int, int h) const { return {look_up(nibbles, h, nonlinear_levels()), low_half(scale)}; }
};

struct Q4_1 : Blocks<32, 20, 1, 0, true> {
  uint32_t head;  // scale and offset
  Loaded<4> nibbles;
  DEVICE Q4_1(Address b, int) : head(read<uint32_t>(b)), nibbles(b + 4) {}
  DEVICE Run run(int, int h) const { return {field<4>(nibbles, 4 * h), low_half(head), high_half(head)}; }
};

struct Q5_1 : Blocks<32, 24, 1, 0, true> {
  uint2 head;  // scale and offset, and the fifth bits
  Loaded<8> nibbles;
  DEVICE Q5_1(Address b, int) : head(read<uint2>(b)), nibbles(b + 8) {}
  DEVICE Run run(int, int h) const {
    return {with_fifth_bits(field<4>(nibbles, 4 * h), head.y >> 16 * h), low_half(head.x), high_half(head.x)};
  }
};

struct Q8_0 : Blocks<32, 34, 1, 0> {
  uint32_t scale;
  Loaded<2, FOLLOWED> first;
  Loaded<2> second;
  DEVICE Q8_0(Address b, int) : scale(read<uint16_t>(b)), first(b + 2), second(b + 2, 16) {}
  DEVICE Run run(int, int h) const { return {h ? Bytes(second) : Bytes(first), low_half(scale)}; }
};

struct MXFP4 : Blocks<32, 17, 1, 0> {
  uint32_t exponent;
  Loaded<1> nibbles;
  DEVICE MXFP4(Address b, int) : exponent(read<uint8_t>(b)), nibbles(b + 1) {}
  DEVICE Run run(int, int h) const { return {look_up(nibbles, h, fp4_levels()), fp4_scale(exponent)}; }
};

struct Q2_K : Blocks<256, 84, 2, 0, true> {
  static constexpr bool SPLIT = true;
  uint32_t factors;  // a byte for each run: a nibble for its scale and one for its offset
  Loaded<4> pairs;
  uint32_t tail;  // scale and offset
  DEVICE Q2_K(Address b, int s)
      : factors(read<uint32_t>(b + s / 2 * 4)), pairs(b + 16 + s / 4 * 32 + s % 2 * 16), tail(read<uint32_t>(b + 80)) {}
  DEVICE Run run(int s, int h) const {
    return {field<2>(pairs, (s & 2) * 2 + 2 * h), times_byte(low_half(tail), factors & 0x0f0f0f0f, s % 2 + 2 * h),
            times_byte(-high_half(tail), factors >> 4 & 0x0f0f0f0f, s % 2 + 2 * h)};
  }
};

struct Q3_K : Blocks<256, 110, 2, 4> {
  static constexpr bool SPLIT = true;
  Loaded<2, FOLLOWED> thirds, pairs;
  uint32_t low_factors[2], high_factors[2];  // the bytes with each run's nibble, and with its two bits more
  uint32_t scale;
  DEVICE Q3_K(Address b, int s)
      : thirds(b, s % 2 * 16),
        pairs(b, 32 + s / 4 * 32 + s % 2 * 16),
        low_factors{read<uint8_t>(b + 96 + (s & 2) * 2 + s % 2), read<uint8_t>(b + 98 + (s & 2) * 2 + s % 2)},
        high_factors{read<uint8_t>(b + 104 + s % 2), read<uint8_t>(b + 106 + s % 2)},
        scale(read<uint16_t>(b + 108)) {}
  DEVICE Run run(int s, int h) const {
    int factor = ((h ? low_factors[1] : low_factors[0]) >> (s & 4) & 15) |
                 ((h ? high_factors[1] : high_factors[0]) >> (s & 6) & 3) << 4;
    return {with_high_field<1, 2>(field<2>(pairs, (s & 2) * 2 + 2 * h), thirds, (s & 6) + h), low_half(scale) * (factor - 32)};
  }
};

// Scales a run of Q4_K or Q5_K by their common head: scale, offset, and 6-bit factors for both.
DEVICE Run scaled_by_head(Bytes levels, uint4 head, int s, int h) {
  auto times_factor = [&](float x, uint32_t early, uint32_t late) {
    uint32_t four = (early >> (s & 4) / 2 & 0x30303030u) | ((s & 4 ? late : early) & 0x0f0f0f0fu);
    return times_byte(x, four, (s & 2) + h);
  };
  return {levels, times_factor(low_half(head.x), head.y, head.w), times_factor(-high_half(head.x), head.z, head.w >> 4)};
}

struct Q4_K : Blocks<256, 144, 2, 0, true> {
  uint4 head;
  Loaded<16> nibbles;
  DEVICE Q4_K(Address b, int s) : head(read<uint4>(b)), nibbles(b + 16 + 16 * s) {}
  DEVICE Run run(int s, int h) const { return scaled_by_head(field<4>(nibbles, 4 * h), head, s, h); }
};

struct Q5_K : Blocks<256, 176, 2, 0, true> {
  uint4 head;
  Loaded<16> fifths, nibbles;
  DEVICE Q5_K(Address b, int s) : head(read<uint4>(b)), fifths(b + 16 + s % 2 * 16), nibbles(b + 48 + 16 * s) {}
  DEVICE Run run(int s, int h) const {
    return scaled_by_head(with_high_field<1, 4>(field<4>(nibbles, 4 * h), fifths, (s & 6) + h), head, s, h);
  }
};

struct Q6_K : Blocks<256, 210, 4, 32> {
  static constexpr bool SPLIT = true;
  Loaded<2, FOLLOWED> nibbles, pairs;
  int first_factor, second_factor;
  uint32_t scale;
  DEVICE Q6_K(Address b, int s)
      : nibbles(b, 16 * s),
        pairs(b, 128 + s / 4 * 32 + s % 2 * 16),
        first_factor(read<int8_t>(b + (s + (s & 4)) + 192)),
        second_factor(read<int8_t>(b + (s + (s & 4)) + 196)),
        scale(read<uint16_t>(b + 208)) {}
  DEVICE Run run(int s, int h) const {
    return {with_high_field<2, 4>(field<4>(nibbles, 4 * h), pairs, (s & 2) + 4 * h),
            low_half(scale) * (h ? second_factor : first_factor)};
  }
};

struct IQ4_XS : Blocks<256, 136, 1, 0> {
  uint2 head;  // scale, and the factors' two high bits and then their nibbles
  Loaded<8> nibbles;
  DEVICE IQ4_XS(Address b, int s) : head(read<uint2>(b)), nibbles(b + 8 + 16 * s) {}
  DEVICE Run run(int s, int h) const {
    int factor = (head.y >> 4 * s & 15) | (head.x >> (16 + 2 * s) & 3) << 4;
    return {look_up(nibbles, h, nonlinear_levels()), low_half(head.x) * (factor - 32)};
  }
};

// A float format has a function widen(word, i) that returns the i-th value in a word.
template <class Bits_, bool HALF_ = false>
struct Floats {
  using Bits = Bits_;
  static constexpr bool QUANTISED = false, HALF = HALF_;
  static constexpr int VALUES = 1, BYTES = sizeof(Bits), SPAN = 1;
};

struct F32 : Floats<uint32_t> {
  static DEVICE float widen(uint32_t word, int) { return __uint_as_float(word); }
};

struct F16 : Floats<uint16_t, true> {
  static DEVICE float widen(uint32_t word, int i) { return i ? high_half(word) : low_half(word); }
};

struct BF16 : Floats<uint16_t> {
  static DEVICE float widen(uint32_t word, int i) { return __uint_as_float(i ? word & 0xffff0000u : word << 16); }
};

template <class F>
struct Named {
  using Format = F;
};

// Calls use(Named<F>()) for the format F that GGUF numbers `type`.
//
// The loader says which types a module is wanted for. The driver's compiler then drops the code of
// the others, which is most of what it would spend its time on. It still has to read that code, so a
// module is built twice, and only its second build has ALL_FORMATS: see basicTypes in module.go.
template <class Use>
DEVICE void with_format(int type, Use use) {
  const uint64_t served = served_types();
  const bool only_one = (served & (served - 1)) == 0;
#define FORMAT(number, F) \
  if (served >> number & 1 && (only_one || type == number)) return use(Named<F>());
  FORMAT(0, F32)
  FORMAT(1, F16)
  FORMAT(2, Q4_0)
  FORMAT(3, Q4_1)
  FORMAT(6, Q5_0)
  FORMAT(7, Q5_1)
  FORMAT(8, Q8_0)
  FORMAT(10, Q2_K)
  FORMAT(11, Q3_K)
  FORMAT(12, Q4_K)
  FORMAT(13, Q5_K)
  FORMAT(14, Q6_K)
  FORMAT(20, IQ4_NL)
  FORMAT(23, IQ4_XS)
  FORMAT(30, BF16)
  FORMAT(39, MXFP4)
#ifdef ALL_FORMATS
  FORMAT(16, IQ2_XXS)
  FORMAT(17, IQ2_XS)
  FORMAT(18, IQ3_XXS)
  FORMAT(19, IQ1_S)
  FORMAT(21, IQ3_S)
  FORMAT(22, IQ2_S)
  FORMAT(29, IQ1_M)
  FORMAT(34, TQ1_0)
  FORMAT(35, TQ2_0)
  FORMAT(40, NVFP4)
  FORMAT(41, Q1_0)
  FORMAT(42, Q2_0)
  FORMAT(43, F8_E4M3)
  FORMAT(59, MXFP4_APART)
  FORMAT(60, NVFP4_APART)
  FORMAT(61, F8_APART)
  FORMAT(62, NVFP4_SCALED)
  FORMAT(63, F8_BLOCK)
#endif
#undef FORMAT
}

// Which run of its row is run h of slice s.
DEVICE unsigned run_of_slice(unsigned span, unsigned s, unsigned h) { return s + (s & ~(span - 1)) + h * span; }

// The rest of a quantised row, after so many blocks.
template <class F>
DEVICE WeightRow after_blocks(WeightRow row, unsigned n) { return {row.blocks + n * F::BYTES, row.scales + n * F::SCALE_STEP}; }

// Slice s of a quantised row.
template <class F>
struct Slice {
  static constexpr unsigned PER_BLOCK = F::VALUES / SLICE;
  F loaded;
  DEVICE Slice(WeightRow row, unsigned s) : loaded(load(after_blocks<F>(row, s / PER_BLOCK), s % PER_BLOCK)) {}
  DEVICE Run run(unsigned s, int h) const { return loaded.run(s % PER_BLOCK, h); }

  static DEVICE F load(WeightRow block, unsigned s) {
    if constexpr (F::APART) {
      return F(block, s);
    } else {
      return F(block.blocks, s);
    }
  }
};

// Run r of a row of `cols` values, to be decoded exactly. The run starts within the row.
template <class F, bool QUANTISED = F::QUANTISED>
struct ExactRun {
  Slice<F> slice;
  static DEVICE unsigned slice_of(unsigned r) { return r / (2 * F::SPAN) * F::SPAN + r % F::SPAN; }
  DEVICE ExactRun(WeightRow row, int, unsigned r) : slice(row, slice_of(r)) {}

  DEVICE void decode(unsigned r, float (&out)[RUN]) const {
    const Run run = slice.run(slice_of(r), r / F::SPAN % 2);
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      if constexpr (F::WIDE) {
        const __half2 pair = wide_halves(run.levels, i / 2);
        out[i] = run.scale * (WIDE_UNIT * (i % 2 ? __high2float(pair) : __low2float(pair)));
      } else {
        out[i] = run.scale * (byte_plus_2p23(run.levels.words[i / 4] ^ 0x80808080u, i % 4) - (0x1p23f + 128 + F::ZERO));
      }
      if (F::OFFSET) out[i] += run.offset;
    }
  }
};

// Floats past the row's end are zero.
template <class F>
struct ExactRun<F, false> {
  static constexpr int PER_WORD = 4 / F::BYTES;
  uint32_t words[RUN / PER_WORD] = {};

  DEVICE ExactRun(WeightRow row, int cols, unsigned r) {
    const Address at = row.blocks + r * RUN * F::BYTES;
    const int left = cols - r * RUN;
    if (left >= RUN && at % 16 == 0) {
#pragma unroll
      for (int i = 0; i < RUN / PER_WORD; i += 4)  // as plain loads, these are merged with those below, and come apart
        asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
            : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
            : "l"(at + 4 * i));
    } else {
#pragma unroll
      for (int i = 0; i < RUN; i++)
        if (i < left) words[i / PER_WORD] |= (uint32_t)read<typename F::Bits>(at + i * F::BYTES) << i % PER_WORD * 16;
    }
  }

  DEVICE void decode(unsigned, float (&out)[RUN]) const {
#pragma unroll
    for (int i = 0; i < RUN; i++) out[i] = F::widen(words[i / PER_WORD], i % PER_WORD);
  }
};

// Decodes run r of a row, which is all zeros if it lies past the row's end.
template <class F>
DEVICE void decode(WeightRow row, int cols, unsigned r, float (&out)[RUN]) {
#pragma unroll
  for (float& v : out) v = 0;
  if (r * RUN < cols) ExactRun<F>(row, cols, r).decode(r, out);
}
