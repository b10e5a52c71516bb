// CausalConvBack, with a thread for each value.
#include "common.cuh"

struct ConvolutionBack {
  const Span* spans;
  const float *grad, *weight;
  float* out;
  int channels, taps, dilation;
};

// The grid is the rows of the longest span × blocks of channels × spans.
KERNEL convolve_back(const ConvolutionBack p) {
  begin_kernel();
  const Span s = p.spans[blockIdx.z];
  const int channel = blockIdx.y * blockDim.x + threadIdx.x, row = blockIdx.x;
  if (channel >= p.channels || row >= s.rows) return;
  float sum = 0;
  for (int j = 0; j < p.taps; j++) {
    const int reader = row + (p.taps - 1 - j) * p.dilation;
    if (reader < s.rows) sum = fmaf(p.weight[channel * p.taps + j], p.grad[(size_t)(s.first + reader) * p.channels + channel], sum);
  }
  p.out[(size_t)(s.first + row) * p.channels + channel] = sum;
}
