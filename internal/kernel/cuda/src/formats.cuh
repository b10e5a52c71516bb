// The weight formats. Adding one takes a struct here and a line in with_format.
//
// Kernels see a quantised row as runs of 16 consecutive values. The bytes that hold a run usually
// hold a second one too, and the two make a slice, which is what one thread unpacks at a time.
#pragma once

#include "common.cuh"

constexpr int RUN = 16, SLICE = 2 * RUN;

// Value i of a run is scale * (byte i of q - ZERO) + offset, the byte being signed.
struct Run {
  uint32_t q[4];
  float scale, offset;
};

template <class T>
DEVICE T read(const uint8_t* p) { return *reinterpret_cast<const T*>(p); }

DEVICE float low_half(uint32_t bits) { return __half2float(__ushort_as_half((unsigned short)bits)); }
DEVICE float half_at(const uint8_t* p) { return low_half(read<uint16_t>(p)); }

// Reads 16 bytes at a multiple of ALIGN, touching no aligned word that holds none of them.
template <int ALIGN>
DEVICE Run bytes_at(const uint8_t* p) {
  if constexpr (ALIGN == 16) {
    uint4 v = read<uint4>(p);
    return {{v.x, v.y, v.z, v.w}};
  } else if constexpr (ALIGN == 8) {
    uint2 u = read<uint2>(p), v = read<uint2>(p + 8);
    return {{u.x, u.y, v.x, v.y}};
  } else {
    int skew = ALIGN == 4 ? 0 : (uintptr_t)p & 3;
    const uint32_t* w = reinterpret_cast<const uint32_t*>(p - skew);
    uint32_t words[5] = {w[0], w[1], w[2], w[3], skew ? w[4] : 0};
    Run r = {};
#pragma unroll
    for (int i = 0; i < 4; i++) r.q[i] = __funnelshift_r(words[i], words[i + 1], 8 * skew);
    return r;
  }
}

// The WIDTH bits of each byte from bit `from` on.
template <int WIDTH>
DEVICE Run field(Run bytes, int from) {
#pragma unroll
  for (uint32_t& q : bytes.q) q = q >> from & ((1 << WIDTH) - 1) * 0x01010101u;
  return bytes;
}

// Adds such a field of `high` to each byte of `low`, at bit AT.
template <int WIDTH, int AT>
DEVICE Run with_high_field(Run low, Run high, int from) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    low.q[i] |= __funnelshift_r(high.q[i], high.q[i], from - AT) & ((1 << WIDTH) - 1) * 0x01010101u << AT;
  return low;
}

// Adds bit i of `bits` to byte i, as its fifth bit.
DEVICE Run with_fifth_bits(Run low, uint32_t bits) {
#pragma unroll
  for (int i = 0; i < 4; i++) low.q[i] |= (bits >> 4 * i & 15) * 0x02040810u & 0x10101010u;
  return low;
}

// Replaces each byte by the entry that its low or its high nibble selects in a table of 16 bytes.
DEVICE Run look_up(Run bytes, int high, uint4 table) {
  auto four = [&](uint32_t nibbles, uint32_t sides) {
    return __byte_perm(__byte_perm(table.x, table.y, nibbles), __byte_perm(table.z, table.w, nibbles), sides);
  };
#pragma unroll
  for (uint32_t& q : bytes.q) {
    uint32_t sides = (q >> 1 & 0x44444444u) | 0x32103210u;
    q = __byte_perm(four(q, sides), four(q >> 16, sides >> 16), high ? 0x7531 : 0x6420);
  }
  return bytes;
}

DEVICE Run scaled(Run r, float scale, float offset = 0) {
  r.scale = scale;
  r.offset = offset;
  return r;
}

// A quantised format has blocks of VALUES values in BYTES bytes, and a function unpack(block, s, h)
// that returns run h of the block's slice s. A slice's second run lies SPAN runs after its first.
template <int VALUES_, int BYTES_, int SPAN_, int ZERO_, bool OFFSET_ = false>
struct Blocks {
  static constexpr bool QUANTISED = true, OFFSET = OFFSET_;
  static constexpr int VALUES = VALUES_, BYTES = BYTES_, SPAN = SPAN_, ZERO = ZERO_;
  static constexpr bool NEGATIVE = !ZERO && !OFFSET;  // bytes may be below zero
};

struct Q4_0 : Blocks<32, 18, 1, 8> {  // scale 2, nibbles 16
  static DEVICE Run unpack(const uint8_t* b, int, int h) { return scaled(field<4>(bytes_at<2>(b + 2), 4 * h), half_at(b)); }
};

struct Q4_1 : Blocks<32, 20, 1, 0, true> {  // scale 2, offset 2, nibbles 16
  static DEVICE Run unpack(const uint8_t* b, int, int h) {
    uint32_t head = read<uint32_t>(b);
    return scaled(field<4>(bytes_at<4>(b + 4), 4 * h), low_half(head), low_half(head >> 16));
  }
};

struct Q5_0 : Blocks<32, 22, 1, 16> {  // scale 2, fifth bits 4, nibbles 16
  static DEVICE Run unpack(const uint8_t* b, int, int h) {
    return scaled(with_fifth_bits(field<4>(bytes_at<2>(b + 6), 4 * h), read<uint16_t>(b + 2 + 2 * h)), half_at(b));
  }
};

struct Q5_1 : Blocks<32, 24, 1, 0, true> {  // scale 2, offset 2, fifth bits 4, nibbles 16
  static DEVICE Run unpack(const uint8_t* b, int, int h) {
    uint2 head = read<uint2>(b);
    Run r = with_fifth_bits(field<4>(bytes_at<8>(b + 8), 4 * h), head.y >> 16 * h);
    return scaled(r, low_half(head.x), low_half(head.x >> 16));
  }
};

struct Q8_0 : Blocks<32, 34, 1, 0> {  // scale 2, bytes 32
  static DEVICE Run unpack(const uint8_t* b, int, int h) { return scaled(bytes_at<2>(b + 2 + 16 * h), half_at(b)); }
};

struct Q2_K : Blocks<256, 84, 2, 0, true> {  // 4-bit factors 16, bit pairs 64, scale 2, offset 2
  static DEVICE Run unpack(const uint8_t* b, int s, int h) {
    uint32_t factors = read<uint32_t>(b + s / 2 * 4) >> 8 * (s % 2 + 2 * h), tail = read<uint32_t>(b + 80);
    Run r = field<2>(bytes_at<4>(b + 16 + s / 4 * 32 + s % 2 * 16), (s & 2) * 2 + 2 * h);
    return scaled(r, low_half(tail) * (factors & 15), -low_half(tail >> 16) * (factors >> 4 & 15));
  }
};

struct Q3_K : Blocks<256, 110, 2, 4> {  // third bits 32, bit pairs 64, 6-bit factors 12, scale 2
  static DEVICE Run unpack(const uint8_t* b, int s, int h) {
    int run = s / 2 * 4 + 2 * h + s % 2;
    int factor = (b[96 + run % 8] >> run / 8 * 4 & 15) | (b[104 + run % 4] >> run / 4 * 2 & 3) << 4;
    Run r = field<2>(bytes_at<2>(b + 32 + s / 4 * 32 + s % 2 * 16), (s & 2) * 2 + 2 * h);
    return scaled(with_high_field<1, 2>(r, bytes_at<2>(b + s % 2 * 16), run / 2), half_at(b + 108) * (factor - 32));
  }
};

// Scales a run of Q4_K or Q5_K by their common head: scale 2, offset 2, 6-bit factors 12.
DEVICE Run scaled_by_head(Run r, uint4 head, int s, int h) {
  auto factor = [&](uint32_t early, uint32_t late) {
    uint32_t four = s < 4 ? early & 0x3f3f3f3fu : (late & 0x0f0f0f0fu) | (early >> 2 & 0x30303030u);
    return (float)(uint8_t)(four >> 8 * (s & 2) >> 8 * h);
  };
  return scaled(r, low_half(head.x) * factor(head.y, head.w), -low_half(head.x >> 16) * factor(head.z, head.w >> 4));
}

struct Q4_K : Blocks<256, 144, 2, 0, true> {  // head 16, nibbles 128
  static DEVICE Run unpack(const uint8_t* b, int s, int h) {
    return scaled_by_head(field<4>(bytes_at<16>(b + 16 + 16 * s), 4 * h), read<uint4>(b), s, h);
  }
};

struct Q5_K : Blocks<256, 176, 2, 0, true> {  // head 16, fifth bits 32, nibbles 128
  static DEVICE Run unpack(const uint8_t* b, int s, int h) {
    Run r = field<4>(bytes_at<16>(b + 48 + 16 * s), 4 * h);
    return scaled_by_head(with_high_field<1, 4>(r, bytes_at<16>(b + 16 + s % 2 * 16), (s & 6) + h), read<uint4>(b), s, h);
  }
};

struct Q6_K : Blocks<256, 210, 4, 32> {  // nibbles 128, high bit pairs 64, 8-bit factors 16, scale 2
  static DEVICE Run unpack(const uint8_t* b, int s, int h) {
    Run r = field<4>(bytes_at<2>(b + 16 * s), 4 * h);
    r = with_high_field<2, 4>(r, bytes_at<2>(b + 128 + s / 4 * 32 + s % 2 * 16), (s & 2) + 4 * h);
    return scaled(r, half_at(b + 208) * read<int8_t>(b + 192 + s + (s & 4) + 4 * h));
  }
};

// -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
DEVICE uint4 nonlinear_levels() { return {0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535}; }

struct IQ4_NL : Blocks<32, 18, 1, 0> {  // scale 2, nibbles 16
  static DEVICE Run unpack(const uint8_t* b, int, int h) {
    return scaled(look_up(bytes_at<2>(b + 2), h, nonlinear_levels()), half_at(b));
  }
};

struct IQ4_XS : Blocks<256, 136, 1, 0> {  // scale 2, the factors' high bit pairs 2 and nibbles 4, nibbles 128
  static DEVICE Run unpack(const uint8_t* b, int s, int h) {
    uint2 head = read<uint2>(b);
    int factor = (head.y >> 4 * s & 15) | (head.x >> (16 + 2 * s) & 3) << 4;
    return scaled(look_up(bytes_at<8>(b + 8 + 16 * s), h, nonlinear_levels()), low_half(head.x) * (factor - 32));
  }
};

struct MXFP4 : Blocks<32, 17, 1, 0> {  // exponent 1, nibbles 16
  static DEVICE Run unpack(const uint8_t* b, int, int h) {
    // The E2M1 floats are doubled to make them integers, so the scale is 2^(exponent - 128).
    uint4 levels = {0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc};
    uint32_t exponent = b[0], scale = exponent < 2 ? 0x200000u << exponent : (exponent - 1) << 23;
    return scaled(look_up(bytes_at<1>(b + 1), h, levels), __uint_as_float(scale));
  }
};

// A float format has a function widen that takes a value from the low bits of a word.
template <class Bits_>
struct Floats {
  using Bits = Bits_;
  static constexpr bool QUANTISED = false;
  static constexpr int VALUES = 1, BYTES = sizeof(Bits), SPAN = 1;
  static constexpr int PER_LOAD = 16 / BYTES;
};

struct F32 : Floats<uint32_t> {
  static DEVICE float widen(uint32_t bits) { return __uint_as_float(bits); }
};

struct F16 : Floats<uint16_t> {
  static DEVICE float widen(uint32_t bits) { return low_half(bits); }
};

struct BF16 : Floats<uint16_t> {
  static DEVICE float widen(uint32_t bits) { return __uint_as_float(bits << 16); }
};

// Calls use(F()) for the format that GGUF numbers `type`.
//
// The loader sets `served` to the types that a module is wanted for, a bit for each. The driver's
// compiler then drops the code of the others, which is most of what it would spend its time on.
template <class Use>
DEVICE void with_format(int type, Use use) {
  uint64_t served = served_types();
  bool only_one = (served & (served - 1)) == 0;
#define FORMAT(number, F) \
  if (served >> number & 1 && (only_one || type == number)) return use(F());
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
#undef FORMAT
}

// Which run of its row is run h of slice s.
DEVICE unsigned run_of_slice(unsigned span, unsigned s, unsigned h) { return s + (s & ~(span - 1)) + h * span; }

// Run h of a row's slice s.
template <class F>
DEVICE Run unpack(const uint8_t* row, unsigned s, int h) {
  constexpr unsigned SLICES = F::VALUES / SLICE;
  return F::unpack(row + s / SLICES * F::BYTES, s % SLICES, h);
}

// Widens the floats in 16 bytes.
template <class F>
DEVICE void widen_all(uint4 bits, float* out) {
  uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < F::PER_LOAD; i++) out[i] = F::widen(words[i * F::BYTES / 4] >> i * F::BYTES % 4 * 8);
}

// Decodes run r of a row of `cols` values, exactly. Values past the row's end are zero.
template <class F>
DEVICE void decode(const uint8_t* row, int cols, unsigned r, float (&out)[RUN]) {
  int left = cols - (int)r * RUN;
#pragma unroll
  for (float& v : out) v = 0;
  if constexpr (F::QUANTISED) {
    if (left <= 0) return;
    Run run = unpack<F>(row, r / (2 * F::SPAN) * F::SPAN + r % F::SPAN, r / F::SPAN % 2);
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      // The byte, made unsigned, becomes the low end of 2^23, which is cheaper than a conversion.
      float level = __uint_as_float(__byte_perm(run.q[i / 4] ^ 0x80808080u, 0x4b000000, 0x7440 + i % 4));
      out[i] = run.scale * (level - (0x1p23f + 128 + F::ZERO));
      if (F::OFFSET) out[i] += run.offset;
    }
  } else if (const uint8_t* p = row + r * RUN * F::BYTES; left >= RUN && (uintptr_t)p % 16 == 0) {
#pragma unroll
    for (int i = 0; i < RUN; i += F::PER_LOAD) widen_all<F>(read<uint4>(p + i * F::BYTES), out + i);
  } else {
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (i < left) out[i] = F::widen(read<typename F::Bits>(p + i * F::BYTES));
  }
}
