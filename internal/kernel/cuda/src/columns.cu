// KeepColumns, with a thread for each value.
#include "common.cuh"

struct KeepColumns {
  const float *x, *columns;
  float* out;
  int rows, width, count;
};

KERNEL keep_columns(const KeepColumns p) {
  begin_kernel();
  const size_t at = (size_t)blockIdx.x * blockDim.x + threadIdx.x, row = at / p.width;
  if (row >= p.rows) return;
  bool kept = false;
  for (int i = 0; i < p.count; i++) kept |= p.columns[row * p.count + i] == (float)(at % p.width);
  p.out[at] = kept ? p.x[at] : -INFINITY;
}
