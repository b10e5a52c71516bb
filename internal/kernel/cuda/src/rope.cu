// Rope, with the RMSNorm of each head that may come before it.
#include "rope.cuh"

struct RopeParams {
  Rotation rotation;
  int rows, heads, dim;
};

constexpr int ROPE_WARPS = 8;

// A warp for each head of each token.
template <int D>
DEVICE void rope(const RopeParams& p) {
  __shared__ float heads[ROPE_WARPS][D];
  begin_kernel();
  int warp = threadIdx.x / WARP, row = blockIdx.x * ROPE_WARPS + warp;
  if (row < p.rows) rotate_head<D>(p.rotation, (size_t)row * p.dim, p.dim, p.rotation.positions[row / p.heads], true, heads[warp]);
}

KERNEL rope_128(const RopeParams p) { rope<128>(p); }
KERNEL rope_256(const RopeParams p) { rope<256>(p); }
KERNEL rope_512(const RopeParams p) { rope<512>(p); }
