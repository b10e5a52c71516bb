// The normalisation and rotation of one head, for the rope kernel and for attention's fused one.
#pragma once

#include "common.cuh"

// An optional RMSNorm and then an optional Rope, over the heads at x.
struct Rotation {
  const float* x;
  const float* norm_weight;  // null: no RMSNorm
  float* normed;
  const float* frequencies;  // null: no Rope
  const int* positions;
  float* rotated;
  float eps, magnitude;
  int dims, interleaved;
};

// Reduces the angle to half turns with 48 bits of 1/π, so that it stays accurate at any position
// without the local memory and the long path that sincosf has for large angles.
DEVICE void sine_and_cosine(float angle, float* sine, float* cosine) {
  constexpr float HIGH = 0.318309873342514038f, LOW = 1.28412766334518e-8f;
  float half_turns = angle * HIGH;
  float rest = fmaf(angle, LOW, fmaf(angle, HIGH, -half_turns));
  sincospif(fmaf(-2.0f, rintf(0.5f * half_turns), half_turns) + rest, sine, cosine);
}

// One warp takes the dim <= D values at r.x + at through both steps, into `head` in shared memory.
// With `publish` it also writes the result of each step.
template <int D>
DEVICE void rotate_head(const Rotation& r, size_t at, int dim, int position, bool publish, float* head) {
  const int lane = threadIdx.x % WARP, couples = r.dims / 2;
  float x[D / WARP], weight[D / WARP], frequency[D / WARP / 2];
#pragma unroll
  for (int i = 0; i < D / WARP; i++) {
    int d = lane + i * WARP;
    x[i] = d < dim ? r.x[at + d] : 0;
    weight[i] = r.norm_weight && d < dim ? r.norm_weight[d] : 0;
    if (i < D / WARP / 2) frequency[i] = d < couples ? r.frequencies[d] : 0;
  }

  if (r.norm_weight) {  // summed as NARROW_ROW describes
    float squares = 0;
#pragma unroll
    for (int i = 0; i < D / WARP; i++) squares = fmaf(x[i], x[i], squares);
    float scale = rms_scale(warp_sum(squares), dim, r.eps);
#pragma unroll
    for (int i = 0; i < D / WARP; i++) {
      x[i] = x[i] * scale * weight[i];
      if (publish && lane + i * WARP < dim) r.normed[at + lane + i * WARP] = x[i];
    }
  }
#pragma unroll
  for (int i = 0; i < D / WARP; i++) head[lane + i * WARP] = x[i];
  __syncwarp();
  if (!r.frequencies) return;

#pragma unroll
  for (int i = 0; i < D / WARP / 2; i++) {
    int c = lane + i * WARP;
    if (c >= couples) break;
    float sine, cosine;
    sine_and_cosine((float)position * frequency[i], &sine, &cosine);
    int first = r.interleaved ? 2 * c : c, second = first + (r.interleaved ? 1 : couples);
    float a = head[first], b = head[second];
    head[first] = (a * cosine - b * sine) * r.magnitude;
    head[second] = (a * sine + b * cosine) * r.magnitude;
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < D / WARP; i++) {
    int d = lane + i * WARP;
    if (publish && d < dim) r.rotated[at + d] = head[d];
  }
}
