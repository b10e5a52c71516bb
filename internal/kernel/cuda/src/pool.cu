// Pool. A thread takes one channel through one group.
#include "common.cuh"

// The twin of kernel.Mean.
struct Mean {
  float peak, total, sum;

  DEVICE void include(float value, float gate) {
    const float top = total == 0 ? gate : fmaxf(peak, gate), fade = total == 0 ? 0 : expf(peak - top), weight = expf(gate - top);
    peak = top, total = fmaf(total, fade, weight), sum = fmaf(sum, fade, weight * value);
  }
};

struct Pool {
  const Span* spans;
  const float *values, *gates, *bias;
  float* out;
  size_t offset;
  int dim, group_size, halves;
};

// Returns a mean with the span's rows of one group included, from one column of the inputs.
DEVICE Mean include_group(const Pool& p, const Span& span, int group, int column, Mean mean) {
  const int start = group * p.group_size, end = min(start + p.group_size, span.past + span.rows), width = p.halves * p.dim;
#pragma unroll 4
  for (int position = max(start, span.past); position < end; position++) {
    const size_t at = (size_t)(span.first + position - span.past) * width + column;
    mean.include(p.values[at], p.gates[at] + p.bias[(position - start) * width + column]);
  }
  return mean;
}

// The grid is groups, from that of a span's first row to the one that is under way after it, × spans × blocks
// of channels.
KERNEL pool(const Pool p) {
  begin_kernel();
  const Span span = p.spans[blockIdx.y];
  const int c = blockIdx.z * blockDim.x + threadIdx.x, end = span.past + span.rows;
  const int oldest = span.past / p.group_size, newest = end / p.group_size, group = oldest + blockIdx.x;
  if (c >= p.dim || group > newest) return;

  // What the rows before the span have given to a group.
  auto begun = [&](int g) {
    return span.past > 0 && g - oldest < p.halves ? reinterpret_cast<const Mean*>(span.before + p.offset)[(g - oldest) * p.dim + c] : Mean{};
  };
  Mean mean = begun(group);
  if (p.halves == 2) mean = include_group(p, span, group - 1, c, mean);
  mean = include_group(p, span, group, (p.halves - 1) * p.dim + c, mean);

  const int last = (group + 1) * p.group_size - 1;
  for (int position = max(group * p.group_size, span.past); position < min(last + 1, end); position++) {
    p.out[(size_t)(span.first + position - span.past) * p.dim + c] = position == last ? mean.sum / mean.total : 0;
  }
  if (group < newest) return;
  Mean* after = reinterpret_cast<Mean*>(span.after + p.offset);
  after[c] = mean;
  if (p.halves == 2) after[p.dim + c] = include_group(p, span, group, c, begun(group + 1));
}
