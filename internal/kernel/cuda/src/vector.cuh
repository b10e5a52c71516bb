// What the matrix-vector products, for decoding, have in common.
//
// A row of the grid serves one job, and each block has some rows of one matrix. A block asks L2 for
// its first weights while the kernels ahead still run, computes the job's whole input into shared
// memory, and then multiplies.
#pragma once

#include "dispatch.cuh"
#include "formats.cuh"
#include "input.cuh"
#include "route.cuh"

// Where the jobs of a CachedExperts come from: `jobs`, or else a pair each of `ids`.
struct DeviceJobs {
  const Job* jobs;
  const int* ids;
  const Address* slots;
  int fresh;     // the kernel ahead writes them
  int collects;  // the first row of the grid has no job, and brings the CPU's results
  int gathers;   // the jobs that have sources do
};

struct VectorProduct {
  Input input;
  Matrix matrices[MAX_MATRICES];
  int job_size;   // the most rows of input in a job
  int units;      // in a row of floats
  int team_size;  // min(units, ROW_THREADS)
  int teams;      // in a block
  int ahead;      // how many rows ahead of its work a block asks L2 for weights
  int staged;     // if not zero, where in its shared memory a block of vector_bytes has room for all its weights
  int rehearses;  // vector_router does
  Router router;  // of vector_router
  unsigned* counters;
  DispatchParams dispatch;  // of the jobs; or if it has pairs and follows a router, for that to do
  DeviceJobs cached;
  Work<32> work;
};

// A block's job, and its expert's sources if that is gathered.
struct Assignment {
  Job job;
  const Source* sources;
};

DEVICE Assignment assignment_of(const VectorProduct& p, int j) {
  const DeviceJobs& d = p.cached;
  if (d.ids) return {{d.slots[fresh(d.ids + j)], j, 1, (uint16_t)j}};
  if (!d.jobs) return {p.work.job(j, p.job_size)};
  const uint64_t* words = reinterpret_cast<const uint64_t*>(d.jobs + j);
  const uint64_t slot = fresh(words), rest = fresh(words + 1);
  return {{slot, (int)rest, (uint16_t)(rest >> 32), (uint16_t)(rest >> 48)}, d.gathers ? fresh(p.dispatch.out.sources + j) : nullptr};
}

// Opens a vector product, and returns the block's job: after a barrier, unless it is empty. A kernel whose
// jobs are fresh lets the next one start only once they are written, so that one may read them at once. It
// may also write their slots and their results at once, since all that came before the jobs has ended.
DEVICE Job begin_product(const VectorProduct& p) {
  __shared__ Assignment own;
  const DeviceJobs& d = p.cached;
  if (d.ids && blockIdx.x + blockIdx.y == 0) prefetch_slots(d.slots);
  if (d.fresh) await_inputs();
  if (!d.fresh || !d.gathers) start_next_kernel();
  const int j = blockIdx.y - d.collects;
  if (j < 0) {
    collect_results(p.dispatch.out, p.dispatch.host, p.matrices[0].out, p.matrices[0].rows);
    return {};
  }
  if (threadIdx.x == 0) own = assignment_of(p, j);  // if every warp asked, they would queue at one line of L2
  __syncthreads();
  if (own.sources) gather_share(p.matrices, own.sources, p.dispatch.pieces, own.job.slot);
  start_next_kernel();
  // The next kernel waits for this one alone, which therefore must not end before those ahead of it.
  if (own.job.count == 0 && blockIdx.x + j == 0) await_inputs();
  return own.job;
}

// Asks L2 for the weights of the norm, and for so many biases if there are any.
DEVICE void prefetch_vectors(const Input& in, Address biases, int rows) {
  if (biases && threadIdx.x < rows) prefetch(biases + 4 * threadIdx.x);
  if (in.stages & NORMED && 4 * threadIdx.x < in.width) prefetch(in.norm + 4 * threadIdx.x);
}
