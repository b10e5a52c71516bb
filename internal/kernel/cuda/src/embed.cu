// Embed, with a block for each token.
#include "formats.cuh"

struct Embed {
  Address table;
  const int* ids;
  float* out;
  int type, cols, row_bytes;
};

KERNEL embed(const Embed p) {
  begin_kernel();
  const Address row = p.table + (size_t)p.ids[blockIdx.x] * p.row_bytes;
  float* out = p.out + (size_t)blockIdx.x * p.cols;
#pragma unroll 1
  for (int r = threadIdx.x; r * RUN < p.cols; r += blockDim.x) {
    float values[RUN];
    with_format(p.type, [&](auto named) { decode<typename decltype(named)::Format>({row}, p.cols, r, values); });
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (r * RUN + i < p.cols) out[r * RUN + i] = values[i];
  }
}
