// Dispatching in a launch of its own, where the router's last block cannot do it.
#include "dispatch.cuh"

constexpr int MAX_PAIRS = 1024;

KERNEL __launch_bounds__(MAX_PAIRS) dispatch(const __grid_constant__ DispatchParams p) {
  __shared__ Choices<MAX_PAIRS> c;
  prefetch_tables(p);
  begin_kernel();
  prepare_dispatch(p, c);
  dispatch_pairs(p, c, p.ids, false);
}
