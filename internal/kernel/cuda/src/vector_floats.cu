// The vector product in float32: for float weights, routers among them, and for Exact.
//
// A thread keeps to one run of the columns, with that part of the input in registers, and walks down
// the rows. The threads that cover a row are a team. Their partial sums meet in shared memory, in an
// order that depends on the number of columns alone. A job is one token.
#include "vector.cuh"

constexpr int TURNS = 8;  // rows for each team before the partial sums are added up

struct Part {
  Quad quads[RUN / 4];
};

template <class F>
DEVICE float dot(const ExactRun<F>& run, const Part& x, unsigned r) {
  float w[RUN], sum = 0;
  run.decode(r, w);
#pragma unroll
  for (int i = 0; i < RUN; i++) sum = fmaf(w[i], x.quads[i / 4].v[i % 4], sum);
  return sum;
}

// Where a thread is in its block's rows.
struct Walk {
  Address row;
  unsigned stride;  // to its team's next row
  unsigned ahead;   // from a row to the thread's part of the one that is prefetched meanwhile
  int column, team;
};

// Leaves the partial sums of the block's next `rows` rows. It has `left` in all, and line(r) has the scales of
// the r-th.
template <class F, class Lines>
DEVICE void multiply_rows(const VectorProduct& p, Walk walk, int rows, int left, Lines line, float* partial) {
#pragma unroll 1
  for (int unit = walk.column; unit < p.units; unit += ROW_THREADS) {
    Address row = walk.row;
    ExactRun<F> weights({row, line(walk.team)}, p.input.width, unit);
    const Part part = dynamic_shared<Part>()[unit];
    float* sum = partial + threadIdx.x;
#pragma unroll 1
    for (int r = walk.team; r < rows; r += p.teams, sum += p.teams * p.team_size) {
      if (r < left - p.ahead) prefetch(row + walk.ahead);
      if (r < rows - p.teams) row += walk.stride;
      const WeightRow following{row, line(r < rows - p.teams ? r + p.teams : r)};
      float product;
      if constexpr (sizeof(weights) < 64) {  // the registers hold the next row's too
        const ExactRun<F> next(following, p.input.width, unit);
        product = dot(weights, part, unit);
        weights = next;
      } else {
        product = dot(weights, part, unit);
        if (r < rows - p.teams) weights = {following, p.input.width, (unsigned)unit};
      }
      *sum = unit < ROW_THREADS ? product : *sum + product;
    }
  }
}

// Adds up the partial sums of each row with eight lanes, and calls store(row, sum) in one.
template <class Store>
DEVICE void add_partial_sums(const float* partial, int rows, int per_row, Store store) {
  constexpr int LANES = 8;
  const int lane = threadIdx.x % LANES;
#pragma unroll 1
  for (int r = threadIdx.x / LANES; (r & -(WARP / LANES)) < rows; r += ROW_THREADS / LANES) {
    const float* own = partial + min(r, rows - 1) * per_row;
    float sum = 0;
    if (per_row % 4 == 0) {
#pragma unroll 1
      for (int i = 4 * lane; i < per_row; i += 8 * LANES)
        sum += total(load_quad<true>(own + i, 1)) + total(load_quad<true>(own + i + 4 * LANES, per_row - i - 4 * LANES));
    } else {
#pragma unroll 1
      for (int i = lane; i < per_row; i += LANES) sum += own[i];
    }
    sum = warp_sum<LANES>(sum);
    if (lane == 0 && r < rows) store(r, sum);
  }
}

// Computes a block's outputs. compute(sink) awaits the kernel's inputs, and makes the job's as compute_row does.
template <class Compute>
DEVICE void vector_product(const VectorProduct& p, const Job& job, float* partial, Compute compute) {
  const Share share = share_of(p.matrices, blockIdx.x);
  const Matrix& m = p.matrices[share.matrix];
  const int rows = min(m.share, m.rows - share.first);

  Walk walk;
  walk.team = threadIdx.x / p.team_size, walk.column = threadIdx.x % p.team_size;
  walk.row = m.row(job, share.first + walk.team), walk.stride = p.teams * m.row_bytes;
  const unsigned own = (unsigned)walk.column * m.row_bytes / p.team_size;
  walk.ahead = p.ahead * m.row_bytes + own;
  if (walk.team >= p.teams) walk.team = rows;  // a thread that is left over has none
#pragma unroll 1
  for (int r = 0; r + walk.team < min(rows, p.ahead); r += p.teams) prefetch(walk.row + (r * m.row_bytes + own));
  prefetch_vectors(p.input, m.biased ? m.bias_at(job, share.first) : 0, rows);

  float* out = m.out + (size_t)p.work.to.row(job, 0) * m.rows + share.first;
  compute([&](int c, Quad q) { dynamic_shared<Quad>()[c / 4] = q; });

#pragma unroll 1
  for (int done = 0; done < rows; done += TURNS * p.teams, walk.row += TURNS * walk.stride) {
    const int now = min(TURNS * p.teams, rows - done);
    __syncthreads();
    if (walk.team < now) {
      auto line = [&](int r) { return m.line(job, share.first + done + r); };
      with_format(m.type, [&](auto named) { multiply_rows<typename decltype(named)::Format>(p, walk, now, rows - done, line, partial); });
    }
    __syncthreads();
    add_partial_sums(partial, now, p.team_size,
                     [&](int r, float sum) { out[done + r] = sum + m.bias_of(job, share.first + done + r); });
  }
}

KERNEL __launch_bounds__(ROW_THREADS, 2) vector_floats(const __grid_constant__ VectorProduct p) {
  __shared__ __align__(16) float partial[TURNS * ROW_THREADS];
  const Job job = begin_product(p);
  if (job.count == 0) return;
  vector_product(p, job, partial, [&](auto sink) { compute_row(p.input, p.work.from.row(job, 0), blockIdx.x == gridDim.x - 1, sink); });
}

// The last block of a token chooses its experts. If that is the only token, it may dispatch its pairs too. Its
// other warps then send the token to the host meanwhile, which costs nothing if the host turns out to get no pair.
DEVICE void route(const VectorProduct& p, Choices<MAX_TOP_K>& choices, bool real) {
  const DispatchParams& d = p.dispatch;
  const bool dispatches = real && d.pairs;
  if (dispatches) prepare_dispatch(d, choices);
  bool dispatched = false;
  if (threadIdx.x < WARP) {
    route_token(p.router, blockIdx.y, dynamic_shared<uint32_t>(), real);
    dispatched = dispatches && dispatch_hits(d, dynamic_shared<int>());
  } else if (real && d.host.split && threadIdx.x < ROW_THREADS - WARP) {
    export_token(d, 0, threadIdx.x - WARP, ROW_THREADS - 2 * WARP);
    __threadfence_system();
  }
  if (!__syncthreads_or(dispatched) && dispatches) dispatch_pairs(d, choices, dynamic_shared<int>(), true);
}

// A dense product whose outputs include a router's logits, and the routing. Its input is aligned, and is at most
// added and normed: the other paths would spill many registers.
//
// The last block is on another multiprocessor each time, which may lack the routing's instructions in its
// cache. So every block may rehearse it while the kernels ahead still run.
KERNEL __launch_bounds__(ROW_THREADS, 2) vector_router(const __grid_constant__ VectorProduct p) {
  __shared__ __align__(16) float partial[TURNS * ROW_THREADS];
  const int token = blockIdx.y;
  start_next_kernel();
  if (p.dispatch.pairs && blockIdx.x == 0) prefetch_tables(p.dispatch);
#pragma unroll 1
  for (int real = !p.rehearses; real <= 1; real++) {
    if (real) {
      vector_product(p, {0, token, 1}, partial, [&](auto sink) { chain_row<true, false>(p.input, token, blockIdx.x == gridDim.x - 1, sink); });
      if (!last_block(p.counters + token, gridDim.x)) return;
    }
    route(p, *reinterpret_cast<Choices<MAX_TOP_K>*>(partial), real);
  }
}
