// CrossEntropy, with a block for each row.
#include "common.cuh"

struct Entropy {
  float* logits;
  const int* targets;
  float* losses;
  int width, back;
  float cap, factor;
};

constexpr int THREADS = WARP * WARP;

// Gives each lane of every warp the value of one warp.
DEVICE float of_each_warp(float x) {
  __shared__ float values[WARP];
  __syncthreads();
  if (threadIdx.x % WARP == 0) values[threadIdx.x / WARP] = x;
  __syncthreads();
  return values[threadIdx.x % WARP];
}

// Calls f with the index and the value of this thread's logits, several of which are in flight at a time.
template <class F>
DEVICE void each_logit(const float* row, int width, F f) {
  constexpr int BATCH = 8;
  for (int first = threadIdx.x; first < width; first += BATCH * THREADS) {
    float x[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) x[i] = first + i * THREADS < width ? row[first + i * THREADS] : 0;
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i * THREADS < width) f(first + i * THREADS, x[i]);
  }
}

KERNEL __launch_bounds__(THREADS) cross_entropy(const Entropy p) {
  begin_kernel();
  float* row = p.logits + (size_t)blockIdx.x * p.width;
  const int target = p.targets[blockIdx.x];
  auto capped = [&](float x) { return p.cap > 0 ? p.cap * tanhf(x / p.cap) : x; };
  const float chosen = capped(row[target]);

  float peak = -INFINITY, total = 0;
  each_logit(row, p.width, [&](int, float x) { peak = fmaxf(peak, x); });
  peak = capped(warp_max(of_each_warp(warp_max(peak))));
  each_logit(row, p.width, [&](int, float x) { total += expf(capped(x) - peak); });
  total = warp_sum(of_each_warp(warp_sum(total)));
  if (threadIdx.x == 0) p.losses[blockIdx.x] = peak - chosen + logf(total);
  if (!p.back) return;

  const float share = p.factor / total;
  each_logit(row, p.width, [&](int i, float x) {
    const float y = p.cap > 0 ? tanhf(x / p.cap) : 0;
    row[i] = (expf(capped(x) - peak) * share - (i == target ? p.factor : 0)) * (1 - y * y);
  });
}
