// The row-wise operations that lead up to a product: Combine, Add and RMSNorm, or an activation.
//
// A block of ROW_THREADS threads computes one row. The same code runs alone in rows.cu, and at the
// start of every block of a vector product, which is why fusing them changes no bits.
#pragma once

#include "common.cuh"

constexpr int ROW_THREADS = 512;

// Each thread works on four consecutive values at a time.
struct alignas(16) Quad {
  float v[4];
};

// ALIGNED promises that rows are aligned to 16 bytes. Values past `width` read as zero.
template <bool ALIGNED>
DEVICE Quad load_quad(const float* row, int c, int width) {
  auto at = [&](int i) { return c + i < width ? row[c + i] : 0; };
  return ALIGNED ? *reinterpret_cast<const Quad*>(row + c) : Quad{{at(0), at(1), at(2), at(3)}};
}

template <bool ALIGNED>
DEVICE void store_quad(float* row, int c, int width, Quad q) {
  if (ALIGNED) {
    *reinterpret_cast<Quad*>(row + c) = q;
  } else {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (c + i < width) row[c + i] = q.v[i];
  }
}

DEVICE void add_scaled(Quad& sum, float factor, Quad q) {
#pragma unroll
  for (int i = 0; i < 4; i++) sum.v[i] = fmaf(factor, q.v[i], sum.v[i]);
}

// The largest magnitude's bits. They order as integers, and unlike with fmaxf a NaN wins.
DEVICE uint32_t magnitude_bits(Quad q) {
  uint32_t most = 0;
#pragma unroll
  for (float v : q.v) most = max(most, __float_as_uint(v) & 0x7fffffffu);
  return most;
}

// Returns activate(gate, up) at column c. `up` is optional.
template <bool ALIGNED>
DEVICE Quad activate_quad(Activation a, const float* gate, const float* up, size_t start, int c, int width) {
  Quad g = load_quad<ALIGNED>(gate + start, c, width), u = {{1, 1, 1, 1}};
  if (up) u = load_quad<ALIGNED>(up + start, c, width);
  if (a.function == SILU) {  // by far the most common, so its four values run side by side
#pragma unroll
    for (int i = 0; i < 4; i++) g.v[i] = activate({SILU}, g.v[i], u.v[i]);
  } else {
#pragma unroll 1
    for (int i = 0; i < 4; i++) {  // one copy of the code, with the values rotating through it
      g = {{g.v[1], g.v[2], g.v[3], activate(a, g.v[0], u.v[0])}};
      u = {{u.v[1], u.v[2], u.v[3]}};
    }
  }
#pragma unroll
  for (int i = 1; i < 4; i++)
    if (!ALIGNED && c + i >= width) g.v[i] = 0;
  return g;
}

// A stage is present if its output is.
struct Input {
  const float* x;  // the rows, or a Combine's results, or an activation's gates
  const float *weights, *shared, *shared_gate;
  float* combined;
  const float* addend;
  float* sum;
  const float* norm;
  float* normed;
  const float* up;
  Activation activation;
  int activated;  // excludes the other stages
  int width, top_k;
  float eps;
  int aligned;
};

template <bool ALIGNED>
DEVICE Quad combine(const Input& in, size_t token, int c) {
  Quad sum = {};
  size_t pair = token * in.top_k;
#pragma unroll(ALIGNED ? 4 : 1)
  for (int k = 0; k < in.top_k; k++)
    add_scaled(sum, in.weights ? in.weights[pair + k] : 1, load_quad<ALIGNED>(in.x + (pair + k) * in.width, c, in.width));
  if (in.shared)
    add_scaled(sum, in.shared_gate ? sigmoid(in.shared_gate[token]) : 1,
               load_quad<ALIGNED>(in.shared + token * in.width, c, in.width));
  return sum;
}

template <bool ALIGNED>
DEVICE Quad before_norm(const Input& in, size_t row, int c, bool write) {
  size_t start = row * in.width;
  Quad addend = {};
  if (in.sum) addend = load_quad<ALIGNED>(in.addend + start, c, in.width);
  Quad x = in.combined ? combine<ALIGNED>(in, row, c) : load_quad<ALIGNED>(in.x + start, c, in.width);
  if (in.combined && write) store_quad<ALIGNED>(in.combined + start, c, in.width, x);
  if (!in.sum) return x;
  add_scaled(x, 1, addend);
  if (write) store_quad<ALIGNED>(in.sum + start, c, in.width, x);
  return x;
}

DEVICE float block_sum(float x) {
  constexpr int WARPS = ROW_THREADS / WARP;
  __shared__ float partial[WARPS];
  x = warp_sum(x);
  if (threadIdx.x % WARP == 0) partial[threadIdx.x / WARP] = x;
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (float p : partial) sum += p;
  return sum;
}

template <bool ALIGNED, class Sink>
DEVICE void compute_row_as(const Input& in, size_t row, bool write, Sink sink) {
  constexpr int STRIDE = 4 * ROW_THREADS;
  const int first = 4 * threadIdx.x;
  // A norm takes two passes. The first quad stays in registers, and any others are computed again.
  Quad x = {}, weight = {};
  float scale = 0;
  if (in.normed) {
    if (first < in.width) weight = load_quad<ALIGNED>(in.norm, first, in.width);
    float squares = 0;
#pragma unroll 1
    for (int c = first; c < in.width; c += STRIDE) {
      Quad q = before_norm<ALIGNED>(in, row, c, write);
      if (c == first) x = q;
#pragma unroll
      for (float v : q.v) squares = fmaf(v, v, squares);
    }
    scale = rms_scale(block_sum(squares), in.width, in.eps);
  }
#pragma unroll 1
  for (int c = first; (c & -4 * WARP) < in.width; c += STRIDE) {
    if (c >= in.width) {
      x = {};
    } else if (in.activated) {
      x = activate_quad<ALIGNED>(in.activation, in.x, in.up, row * in.width, c, in.width);
    } else if (!in.normed || c != first) {
      if (in.normed) weight = load_quad<ALIGNED>(in.norm, c, in.width);
      x = before_norm<ALIGNED>(in, row, c, write && !in.normed);
    }
    if (in.normed && c < in.width) {
#pragma unroll
      for (int i = 0; i < 4; i++) x.v[i] = ALIGNED || c + i < in.width ? x.v[i] * scale * weight.v[i] : 0;
      if (write) store_quad<ALIGNED>(in.normed + row * in.width, c, in.width, x);
    }
    sink(c, x);
  }
}

// Computes a row, and with `write` stores every stage's output. Whole warps call sink(column, quad),
// so it gets the row padded with zeros to a multiple of 128 values.
template <class Sink>
DEVICE void compute_row(const Input& in, size_t row, bool write, Sink sink) {
  if (in.aligned) {
    compute_row_as<true>(in, row, write, sink);
  } else {
    compute_row_as<false>(in, row, write, sink);
  }
}
