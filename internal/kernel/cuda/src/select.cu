// Select: append_groups, and then for a slab of rows at a time, score_groups and choose_groups.
#include "common.cuh"

constexpr int PAGE_TOKENS = 64, MAX_DIM = 256;

struct Select {
  const Span* spans;
  const float *q, *k, *weights;
  uint32_t* scores;  // (spans, rows of the slab, most_groups), as key_of gives them
  int* chosen;
  size_t offset;
  int heads, dim, group_size, best;
  int first_row, most_groups;
};

DEVICE float* key_ending_at(const Select& p, const Span& span, unsigned position) {
  return reinterpret_cast<float*>(span.pages[position / PAGE_TOKENS] + p.offset) + position % PAGE_TOKENS / p.group_size * p.dim;
}

// The grid is the rows of the longest span × spans, with a thread for each value.
KERNEL append_groups(const Select p) {
  begin_kernel();
  const Span span = p.spans[blockIdx.y];
  const int row = blockIdx.x, position = span.past + row;
  if (row >= span.rows || (position + 1) % p.group_size) return;
  key_ending_at(p, span, position)[threadIdx.x] = p.k[(size_t)(span.first + row) * p.dim + threadIdx.x];
}

// The row that the last two dimensions of a grid stand for: they are the rows of the slab × spans.
struct SelectRow {
  Span span;
  size_t token;
  int groups;  // that are complete; none if the span has no such row
  uint32_t* scores;

  DEVICE SelectRow(const Select& p) : span(p.spans[blockIdx.z]) {
    const int row = p.first_row + blockIdx.y;
    token = span.first + row, groups = row < span.rows ? (span.past + row + 1) / p.group_size : 0;
    scores = p.scores + ((size_t)blockIdx.z * gridDim.y + blockIdx.y) * p.most_groups;
  }
};

// Each warp scores one group at a time.
KERNEL score_groups(const Select p) {
  begin_kernel();
  const SelectRow row(p);
  const int lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
  if (row.groups <= p.best || blockIdx.x * warps >= row.groups) return;
  float* q = dynamic_shared<float>();
  for (int i = threadIdx.x; i < p.heads * p.dim; i += blockDim.x) q[i] = p.q[row.token * p.heads * p.dim + i];
  __syncthreads();
  for (int group = blockIdx.x * warps + threadIdx.x / WARP; group < row.groups; group += gridDim.x * warps) {
    const float* from = key_ending_at(p, row.span, (group + 1) * p.group_size - 1);
    float key[MAX_DIM / WARP], score = 0;
#pragma unroll
    for (int i = 0; i < MAX_DIM / WARP; i++) key[i] = i * WARP + lane < p.dim ? from[i * WARP + lane] : 0;
#pragma unroll 2
    for (int h = 0; h < p.heads; h++) {
      float dot = 0;
#pragma unroll
      for (int i = 0; i < MAX_DIM / WARP; i++) {
        if (i * WARP + lane < p.dim) dot = fmaf(q[h * p.dim + i * WARP + lane], key[i], dot);
      }
      dot = warp_sum(dot);
      if (dot > 0) score += p.weights ? p.weights[row.token * p.heads + h] * dot : dot;
    }
    if (lane == 0) row.scores[group] = key_of(score);
  }
}

constexpr int CHOOSERS = 1024;

// The bits of the k-th largest score, and how many of the k largest have them.
struct Threshold {
  uint32_t least;
  int ties;
};

// It finds them a byte at a time.
DEVICE Threshold find_threshold(const uint32_t* scores, int n, int k) {
  __shared__ int counts[256];
  __shared__ Threshold found;
  Threshold t = {0, k};
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) counts[threadIdx.x] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += CHOOSERS) {
      const uint32_t bits = scores[i];
      if ((bits ^ t.least) >> shift >> 8 == 0) atomicAdd(&counts[bits >> shift & 255], 1);
    }
    __syncthreads();
    if (threadIdx.x < 256) {
      int above = 0;
#pragma unroll 8
      for (int digit = 0; digit < 256; digit++) above += digit > threadIdx.x ? counts[digit] : 0;
      if (above < t.ties && above + counts[threadIdx.x] >= t.ties) found = {t.least | threadIdx.x << shift, t.ties - above};
    }
    __syncthreads();
    t = found;
  }
  return t;
}

// Returns how many earlier threads of the block have a flag, and adds the number of all that do to `total`.
DEVICE int count_earlier(bool flag, int& total) {
  __shared__ int counts[CHOOSERS / WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const unsigned flags = __ballot_sync(ALL_LANES, flag);
  if (lane == 0) counts[warp] = __popc(flags);
  __syncthreads();
  int earlier = total + __popc(flags & ((1u << lane) - 1));
  for (int w = 0; w < warp; w++) earlier += counts[w];
  total += __syncthreads_count(flag);
  return earlier;
}

KERNEL __launch_bounds__(CHOOSERS) choose_groups(const Select p) {
  begin_kernel();
  const SelectRow row(p);
  int* chosen = p.chosen + row.token * p.best;
  if (row.groups <= p.best) {
    for (int group = threadIdx.x; group < row.groups; group += CHOOSERS) chosen[group] = group;
    return;
  }
  const uint32_t* scores = row.scores;
  const Threshold t = find_threshold(scores, row.groups, p.best);
  int tied = 0, taken = 0;
#pragma unroll 1
  for (int first = 0; first < row.groups; first += CHOOSERS) {
    const int group = first + threadIdx.x;
    const uint32_t bits = group < row.groups ? scores[group] : 0;
    const bool ties = group < row.groups && bits == t.least;
    const bool take = (count_earlier(ties, tied) < t.ties && ties) || bits > t.least;
    const int place = count_earlier(take, taken);
    if (take) chosen[place] = group;
  }
}
