// Route, by one warp for each token.
#pragma once

#include "common.cuh"

constexpr int MAX_TOP_K = 64;

struct Router {
  const float *logits, *selection_bias, *expert_scales;
  int* ids;
  float* weights;
  int experts, top_k, scoring, normalize;
  float scale;
  int groups, top_groups, group_best;
};

// Takes the k largest of n keys, lowest index first among equals, and calls take(turn, index) in one
// lane for each. Lane l alone touches keys l, l + 32, ...
template <class Take>
DEVICE void take_best(uint32_t* keys, int n, int k, Take take) {
  const int lane = threadIdx.x % WARP;
  for (int turn = 0; turn < k; turn++) {
    uint32_t best = TAKEN, at = 0;
#pragma unroll 4
    for (int i = lane; i < n; i += WARP)
      if (keys[i] > best) best = keys[i], at = i;
    uint32_t claim = best == warp_max_bits(best) ? ~at : 0;
    if (claim == warp_max_bits(claim)) {
      keys[at] = TAKEN;
      take(turn, at);
    }
  }
  __syncwarp();
}

// take_best for few enough keys to stay in registers. Those in memory are left as they are.
constexpr int FEW_KEYS = 4 * WARP;

template <class Take>
DEVICE void take_best_of_few(const uint32_t* keys, int n, int k, Take take) {
  constexpr int OWN = FEW_KEYS / WARP;
  const int lane = threadIdx.x % WARP;
  uint32_t own[OWN];
#pragma unroll
  for (int i = 0; i < OWN; i++) own[i] = lane + i * WARP < n ? keys[lane + i * WARP] : TAKEN;
#pragma unroll 1
  for (int turn = 0; turn < k; turn++) {
    uint32_t best = TAKEN, claim = 0;
#pragma unroll
    for (uint32_t key : own) best = max(best, key);
    best = warp_max_bits(best);
#pragma unroll
    for (int i = OWN - 1; i >= 0; i--) claim = own[i] == best ? ~(lane + i * WARP) : claim;
    const uint32_t at = ~warp_max_bits(claim);
#pragma unroll
    for (int i = 0; i < OWN; i++) own[i] = lane + i * WARP == at ? TAKEN : own[i];
    if (lane == 0) take(turn, at);
  }
  __syncwarp();
}

// Takes the experts outside the best groups out of the running.
DEVICE void keep_best_groups(const Router& r, uint32_t* keys, uint32_t* group_keys) {
  const int lane = threadIdx.x % WARP, size = r.experts / r.groups;
  __syncwarp();
#pragma unroll 1
  for (int g = lane; g < r.groups; g += WARP) {
    uint32_t best = TAKEN, second = TAKEN;
    for (int i = 0; i < size; i++) {
      uint32_t key = keys[g * size + i];
      second = max(second, min(best, key));
      best = max(best, key);
    }
    group_keys[g] = r.group_best == 1 ? best : key_of(rank_of(best) + rank_of(second));
  }
  take_best(group_keys, r.groups, r.top_groups, [](int, int) {});
#pragma unroll 1
  for (int e = lane; e < r.experts; e += WARP)
    if (group_keys[e / size] != TAKEN) keys[e] = TAKEN;
}

DEVICE void score_experts(const Router& r, const float* logits, float* scores, uint32_t* keys) {
  const int lane = threadIdx.x % WARP;
  float most = -INFINITY, sum = 0, share = 0;
#pragma unroll 4
  for (int e = lane; e < r.experts; e += WARP) most = fmaxf(most, scores[e] = __ldcg(logits + e));
  if (r.scoring == SOFTMAX_SCORES) {
    most = rank_of(warp_max_bits(key_of(most)));
#pragma unroll 4
    for (int e = lane; e < r.experts; e += WARP) sum += scores[e] = expf(scores[e] - most);
    share = 1 / warp_sum(sum);
  } else if (r.scoring == SQRT_SOFTPLUS_SCORES) {
#pragma unroll 1
    for (int e = lane; e < r.experts; e += WARP) scores[e] = sqrt_softplus(scores[e]);
    share = 1;
  }
#pragma unroll 4
  for (int e = lane; e < r.experts; e += WARP) {
    scores[e] = r.scoring == SIGMOID_SCORES ? sigmoid(scores[e]) : scores[e] * share;
    keys[e] = key_of(r.selection_bias ? scores[e] + __ldcg(r.selection_bias + e) : scores[e]);
  }
}

// `memory` is shared, with a word for each group, two for each expert, and MAX_TOP_K more, which
// come first and are left holding the ids. Unless it is `real`, it stores nothing else, and may precede await_inputs.
DEVICE void route_token(const Router& r, size_t token, uint32_t* memory, bool real = true) {
  const int lane = threadIdx.x % WARP;
  uint32_t *chosen = memory, *keys = memory + MAX_TOP_K;
  float* scores = reinterpret_cast<float*>(keys + r.experts);
  score_experts(r, r.logits + token * r.experts, scores, keys);
  if (r.groups > 1) keep_best_groups(r, keys, keys + 2 * r.experts);
  auto choose = [&](int turn, int e) { chosen[turn] = e; };
  r.experts <= FEW_KEYS ? take_best_of_few(keys, r.experts, r.top_k, choose) : take_best(keys, r.experts, r.top_k, choose);

  volatile int* ids = r.ids + token * r.top_k;  // the host may be waiting for these
  float sum = 0;
#pragma unroll 1
  for (int k = lane; k < r.top_k; k += WARP) {
    if (real) ids[k] = chosen[k];
    sum += scores[chosen[k]];
  }
  float divisor = r.normalize ? warp_sum(sum) + 1e-20f : 1;
#pragma unroll 1
  for (int k = lane; k < r.top_k; k += WARP) {
    const float weight = scores[chosen[k]] / divisor * r.scale * (r.expert_scales ? __ldcg(r.expert_scales + chosen[k]) : 1);
    if (real) r.weights[token * r.top_k + k] = weight;
  }
}
