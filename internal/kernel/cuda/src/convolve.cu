// Any CausalConv, with a thread for each value. That of a delta net has a faster kernel in recurrent.cu.
#include "common.cuh"

struct Convolution {
  const Span* spans;
  const float *x, *weight;
  float* out;
  size_t offset;
  int channels, taps, dilation, linear;
};

// The grid is (the rows of a state, and then those of the longest span) × blocks of channels × spans.
KERNEL convolve(const Convolution p) {
  begin_kernel();
  const Span s = p.spans[blockIdx.z];
  const int channel = blockIdx.y * blockDim.x + threadIdx.x, past = (p.taps - 1) * p.dilation, row = (int)blockIdx.x - past;
  if (channel >= p.channels || row >= s.rows) return;
  auto input = [&](int t) {
    if (t >= 0) return p.x[(size_t)(s.first + t) * p.channels + channel];
    return s.before ? reinterpret_cast<const float*>(s.before + p.offset)[(size_t)(t + past) * p.channels + channel] : 0;
  };
  if (row < 0) {
    reinterpret_cast<float*>(s.after + p.offset)[(size_t)blockIdx.x * p.channels + channel] = input(s.rows + row);
    return;
  }
  float sum = 0;
  for (int j = 0; j < p.taps; j++) sum = fmaf(p.weight[channel * p.taps + j], input(row - past + j * p.dilation), sum);
  p.out[(size_t)(s.first + row) * p.channels + channel] = p.linear ? sum : sum * sigmoid(sum);
}
