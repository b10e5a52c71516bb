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

// `left` is how many values the row has from p on, and those past its end read as zero. ALIGNED
// promises that rows start and end at multiples of 16 bytes.
template <bool ALIGNED>
DEVICE Quad load_quad(const float* p, int left) {
  auto at = [&](int i) { return i < left ? p[i] : 0; };
  if (!ALIGNED) return {{at(0), at(1), at(2), at(3)}};
  return left > 0 ? *reinterpret_cast<const Quad*>(p) : Quad{};
}

template <bool ALIGNED>
DEVICE void store_quad(float* p, int left, Quad q) {
  if (ALIGNED) {
    if (left > 0) *reinterpret_cast<Quad*>(p) = q;
  } else {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (i < left) p[i] = q.v[i];
  }
}

// Zeroes the values past the row's end, whatever arithmetic has made of them.
template <bool ALIGNED>
DEVICE Quad clip(Quad q, int left) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    if ((ALIGNED ? 0 : i) >= left) q.v[i] = 0;
  return q;
}

DEVICE void add_scaled(Quad& sum, float factor, Quad q) {
#pragma unroll
  for (int i = 0; i < 4; i++) sum.v[i] = fmaf(factor, q.v[i], sum.v[i]);
}

DEVICE float total(Quad q) { return (q.v[0] + q.v[1]) + (q.v[2] + q.v[3]); }

// The largest magnitude's bits. They order as integers, and unlike with fmaxf a NaN wins.
DEVICE uint32_t magnitude_bits(Quad q) {
  uint32_t most = 0;
#pragma unroll
  for (float v : q.v) most = max(most, __float_as_uint(v) & 0x7fffffffu);
  return most;
}

// Returns activate(gate, up) from index `at` on. `up` is optional.
template <bool ALIGNED>
DEVICE Quad activate_quad(Activation a, const float* gate, const float* up, size_t at, int left) {
  Quad g = load_quad<ALIGNED>(gate + at, left), u = {{1, 1, 1, 1}};
  if (up) u = load_quad<ALIGNED>(up + at, left);
  if (a.function == SILU) {  // by far the most common, so it has no branches and runs side by side
#pragma unroll
    for (int i = 0; i < 4; i++) g.v[i] = times_sigmoid(g.v[i], g.v[i]) * u.v[i];
  } else {
#pragma unroll 1
    for (int i = 0; i < 4; i++) {  // one copy of the code, with the values rotating through it
      g = {{g.v[1], g.v[2], g.v[3], activate(a, g.v[0], u.v[0])}};
      u = {{u.v[1], u.v[2], u.v[3]}};
    }
  }
  return clip<ALIGNED>(g, left);
}

enum Stages { COMBINED = 1, ADDED = 2, NORMED = 4, ACTIVATED = 8 };  // the last excludes the others

struct Input {
  const float* x;  // the rows, or a Combine's results, or an activation's gates
  const float* up;
  Activation activation;
  int stages, width, aligned, top_k;
  float eps;
  const float *weights, *shared, *shared_gate;
  float* combined;
  const float* addend;
  float* sum;
  const float* norm;
  float* normed;
};

template <bool ALIGNED>
DEVICE Quad combine(const Input& in, unsigned token, int c) {
  constexpr int IN_FLIGHT = ALIGNED ? 8 : 1;
  const int left = in.width - c;
  const size_t pair = (size_t)token * in.top_k;
  const float* results = in.x + pair * in.width + c;
  Quad sum = {};
#pragma unroll 1
  for (int first = 0; first < in.top_k; first += IN_FLIGHT) {
    Quad loaded[IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++, results += in.width) loaded[k] = load_quad<ALIGNED>(results, first + k < in.top_k ? left : 0);
    const int own = first + threadIdx.x % IN_FLIGHT;
    const float weight = in.weights && own < in.top_k ? in.weights[pair + own] : 1;
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; k++) add_scaled(sum, __shfl_sync(ALL_LANES, weight, k), loaded[k]);
  }
  if (in.shared)
    add_scaled(sum, in.shared_gate ? sigmoid(in.shared_gate[token]) : 1,
               load_quad<ALIGNED>(in.shared + (size_t)token * in.width + c, left));
  return clip<ALIGNED>(sum, left);
}

template <bool ALIGNED, bool MAY_COMBINE>
DEVICE Quad before_norm(const Input& in, unsigned row, int c, bool write) {
  const size_t at = (size_t)row * in.width + c;
  const int left = in.width - c;
  Quad x, addend = load_quad<ALIGNED>(in.addend + at, in.stages & ADDED ? left : 0);
  if (MAY_COMBINE && in.stages & COMBINED) {
    x = combine<ALIGNED>(in, row, c);
    store_quad<ALIGNED>(in.combined + at, write ? left : 0, x);
  } else {
    x = load_quad<ALIGNED>(in.x + at, left);
  }
  if (in.stages & ADDED) {
    add_scaled(x, 1, addend);
    store_quad<ALIGNED>(in.sum + at, write ? left : 0, x);
  }
  return x;
}

DEVICE float block_sum(float x) {
  __shared__ Quad partial[ROW_THREADS / WARP / 4];
  x = warp_sum(x);
  if (threadIdx.x % WARP == 0) partial[threadIdx.x / WARP / 4].v[threadIdx.x / WARP % 4] = x;
  __syncthreads();
  return total({{total(partial[0]), total(partial[1]), total(partial[2]), total(partial[3])}});
}

constexpr int ROW_STRIDE = 4 * ROW_THREADS;

// Reports whether any thread of the warp has values at its column c.
DEVICE bool warp_within(int c, int width) { return (c & -4 * WARP) < width; }

// A norm takes two passes. The first quad stays in registers, and any others are computed again.
template <bool ALIGNED, bool MAY_COMBINE = true, class Sink>
DEVICE void chain_row(const Input& in, unsigned row, bool write, Sink sink) {
  const int first = 4 * threadIdx.x;
  const float per_value = 1.0f / in.width;
  await_inputs();
  Quad weight = load_quad<ALIGNED>(in.norm + first, in.stages & NORMED ? in.width - first : 0), x = {};
  float squares = 0, scale = 0;
  if (in.stages & NORMED) {
#pragma unroll 1
    for (int c = first; warp_within(c, in.width); c += ROW_STRIDE) {
      const Quad q = before_norm<ALIGNED, MAY_COMBINE>(in, row, c, write);
      if (c == first) x = q;
#pragma unroll
      for (float v : q.v) squares = fmaf(v, v, squares);
    }
    scale = rsqrtf(fmaf(block_sum(squares), per_value, in.eps));
  }
#pragma unroll 1
  for (int c = first; warp_within(c, in.width); c += ROW_STRIDE) {
    if (!(in.stages & NORMED) || c != first) {
      weight = load_quad<ALIGNED>(in.norm + c, in.stages & NORMED ? in.width - c : 0);
      x = before_norm<ALIGNED, MAY_COMBINE>(in, row, c, write && !(in.stages & NORMED));
    }
    if (in.stages & NORMED) {
#pragma unroll
      for (int i = 0; i < 4; i++) x.v[i] = x.v[i] * scale * weight.v[i];
      x = clip<ALIGNED>(x, in.width - c);
      store_quad<ALIGNED>(in.normed + (size_t)row * in.width + c, write ? in.width - c : 0, x);
    }
    sink(c, x);
  }
}

template <bool ALIGNED, class Sink>
DEVICE void activate_row(const Input& in, unsigned row, Sink sink) {
  size_t at = (size_t)row * in.width + 4 * threadIdx.x;
  await_inputs();
#pragma unroll 1
  for (int c = 4 * threadIdx.x; warp_within(c, in.width); c += ROW_STRIDE, at += ROW_STRIDE)
    sink(c, activate_quad<ALIGNED>(in.activation, in.x, in.up, at, in.width - c));
}

// An aligned row that goes through no stage.
template <class Sink>
DEVICE void copy_row(const Input& in, unsigned row, Sink sink) {
  const float* x = in.x + (size_t)row * in.width;
  await_inputs();
#pragma unroll 1
  for (int c = 4 * threadIdx.x; warp_within(c, in.width); c += 2 * ROW_STRIDE) {
    const int d = c + ROW_STRIDE;
    const Quad one = load_quad<true>(x + c, in.width - c), two = load_quad<true>(x + d, in.width - d);
    sink(c, one);
    if (warp_within(d, in.width)) sink(d, two);
  }
}

// Awaits the kernel's inputs and computes a row, and with `write` stores every stage's output. Whole
// warps call sink(column, quad), so it gets the row padded with zeros to a multiple of 128 values.
//
// Each instruction after the wait delays the whole model, so the path is chosen before it.
template <class Sink>
DEVICE void compute_row(const Input& in, unsigned row, bool write, Sink sink) {
  if (in.aligned && !in.stages) {
    copy_row(in, row, sink);
  } else if (in.stages == ACTIVATED) {
    in.aligned ? activate_row<true>(in, row, sink) : activate_row<false>(in, row, sink);
  } else {
    in.aligned ? chain_row<true>(in, row, write, sink) : chain_row<false>(in, row, write, sink);
  }
}

// compute_row for several rows side by side, which go through no stage or only an activation. Whole
// warps call sink(index of the row, column, quad).
template <int ROWS, class Sink>
DEVICE void compute_rows(const Input& in, const int (&rows)[ROWS], int count, Sink sink) {
  await_inputs();
  if (in.aligned && !in.stages) {
#pragma unroll 1
    for (int c = 4 * threadIdx.x; warp_within(c, in.width); c += ROW_STRIDE) {
      Quad loaded[ROWS];
#pragma unroll
      for (int t = 0; t < ROWS; t++) loaded[t] = load_quad<true>(in.x + (size_t)rows[t] * in.width + c, t < count ? in.width - c : 0);
#pragma unroll
      for (int t = 0; t < ROWS; t++)
        if (t < count) sink(t, c, loaded[t]);
    }
    return;
  }
  const unsigned padded = (in.width + 4 * WARP - 1) & -4 * WARP;
#pragma unroll 1
  for (unsigned i = 4 * threadIdx.x; i < count * padded; i += ROW_STRIDE) {
    const int t = i / padded, c = i % padded, left = in.width - c;
    const size_t at = (size_t)rows[t] * in.width + c;
    sink(t, c, in.stages ? activate_quad<false>(in.activation, in.x, in.up, at, left) : load_quad<false>(in.x + at, left));
  }
}
