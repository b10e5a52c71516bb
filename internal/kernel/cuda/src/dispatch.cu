// The first launch of a CachedExperts: one block, with a thread for each pair.
#include "cached.cuh"

constexpr int MAX_PAIRS = 1024, MAX_EXPERTS = 4096;
constexpr int HIT = -2, ON_HOST = -1;  // the places that are no victim's index

struct Victim {
  Address slot;
  Address* owner;
};

struct VictimList {
  int count, next;
  Victim victims[1];  // and the rest
};

struct DispatchParams {
  Dispatch out;
  const int* ids;
  Address* slots;
  const float* x;
  const Source* sources;
  VictimList* victims;
  volatile int* log;  // null if every expert has a slot
  HostShare host;
  int pairs, top_k, width, pieces, job_size;
};

// The first pair that chose an expert leads the others, and these are by leader.
struct Choices {
  int ids[MAX_PAIRS], places[MAX_PAIRS], firsts[MAX_PAIRS];
  Address slots[MAX_PAIRS];
  unsigned missed[MAX_PAIRS / WARP];  // a bit for each leader that has no slot
  int packed, hit_jobs, gathered_jobs, all_jobs, host_pairs;
};

// Returns how many of the misses are to be gathered.
DEVICE int divide(Split* split, int misses) {
  if (!split || split->late) return misses;
  const int m = min(misses, SPLIT_MISSES), credit = split->credit + split->gathered[m] * misses / m;
  split->credit = credit % SPLIT_UNIT;
  return credit / SPLIT_UNIT;
}

// A whole warp finds the next victim that holds none of the pairs' experts, and its first lane takes it.
DEVICE void take_victim(const DispatchParams& p, Choices& c, int leader, int count, int& next) {
#pragma unroll 1
  for (int tries = 0; tries < count; tries++) {
    const int place = next;
    Victim& victim = p.victims->victims[place];
    const Victim was = victim;
    next = place + 1 < count ? place + 1 : 0;
    bool needed = false;
    for (int i = threadIdx.x; i < p.pairs; i += WARP) needed |= was.owner == p.slots + c.ids[i];
    if (__any_sync(ALL_LANES, needed)) continue;
    if (threadIdx.x == 0) {
      if (was.owner) *was.owner = 0;
      victim.owner = p.slots + c.ids[leader];
      *victim.owner = c.slots[leader] = was.slot;
      c.places[leader] = place;
    }
    __syncwarp();
    return;
  }
  __trap();  // the list is too short
}

// The first warp goes through the misses in order.
DEVICE void place_misses(const DispatchParams& p, Choices& c, int misses) {
  const int count = p.victims->count;
  int next = p.victims->next, gathered = 0;
  const int to_gather = __shfl_sync(ALL_LANES, threadIdx.x == 0 ? divide(p.host.split, misses) : 0, 0);
#pragma unroll 1
  for (int word = 0; gathered < to_gather; word++) {
#pragma unroll 1
    for (unsigned bits = c.missed[word]; bits && gathered < to_gather; bits &= bits - 1, gathered++) {
      const int leader = word * WARP + __ffs(bits) - 1;
      take_victim(p, c, leader, count, next);
      if (threadIdx.x == 0) p.out.gathered[gathered] = {c.slots[leader], p.sources + c.ids[leader] * p.pieces};
    }
  }
  if (threadIdx.x == 0) p.victims->next = next, p.out.counts[0] = gathered;
}

// The order of jobs and of their rows depends on timing, but no result does.
DEVICE void list_jobs(const DispatchParams& p, Choices& c, int count) {
  const int pair = threadIdx.x, first = c.firsts[pair] = atomicAdd(&c.packed, count);
  const bool hit = c.places[pair] == HIT;
  for (int done = 0; done < count; done += p.job_size) {
    const Job job{c.slots[pair], first + done, (uint16_t)min(p.job_size, count - done), (uint16_t)(first + done)};
    (hit ? p.out.hit_jobs : p.out.gathered_jobs)[atomicAdd(hit ? &c.hit_jobs : &c.gathered_jobs, 1)] = job;
    p.out.all_jobs[atomicAdd(&c.all_jobs, 1)] = job;
  }
}

// Copies the tokens that have a pair on the host there.
DEVICE void export_tokens(const DispatchParams& p, const Choices& c) {
#pragma unroll 1
  for (int first = 0; first < p.pairs; first += p.top_k) {
    bool wanted = false;
    for (int k = 0; k < p.top_k; k++) wanted |= c.places[first + k] == ON_HOST;
    const size_t row = (size_t)first / p.top_k * p.width;
#pragma unroll 8
    for (int i = threadIdx.x; wanted && i < p.width; i += blockDim.x) p.host.x[row + i] = __ldcg(p.x + row + i);
  }
  __threadfence_system();
  __syncthreads();
}

KERNEL __launch_bounds__(MAX_PAIRS) dispatch(const __grid_constant__ DispatchParams p) {
  __shared__ Choices c;
  const int pair = threadIdx.x;
  const bool real = pair < p.pairs;
  if (pair == 0) c.packed = c.hit_jobs = c.gathered_jobs = c.all_jobs = c.host_pairs = 0;
  prefetch_slots(p.slots);
  if (p.victims && pair < WARP) prefetch(p.victims->victims + fresh(&p.victims->next) + 2 * pair);  // a stale index does no harm
  if (p.host.split) prefetch(p.host.split);
  begin_kernel();
  const int id = c.ids[pair] = real ? p.ids[pair] : -1;
  if (real && p.sources) prefetch(p.sources + id * p.pieces);
  const Address slot = c.slots[pair] = real ? p.slots[id] : 0;
  c.places[pair] = slot ? HIT : ON_HOST;
  __syncthreads();

  int leader = pair, rank = 0, count = 0;  // among the pairs of this expert
  for (int i = p.pairs - 1; i >= 0 && real; i--)
    if (c.ids[i] == id) leader = i, rank += i < pair, count++;
  const bool leads = real && leader == pair;
  const unsigned missed = __ballot_sync(ALL_LANES, leads && !slot);
  if (pair % WARP == 0) c.missed[pair / WARP] = missed;
  if (const int misses = __syncthreads_count(leads && !slot)) {
    if (pair < WARP) place_misses(p, c, misses);
    __syncthreads();
  } else if (pair == 0) {
    p.out.counts[0] = 0;
  }

  const int place = c.places[leader];
  const bool on_host = real && place == ON_HOST;
  if (!leads) c.places[pair] = place;
  if (leads && !on_host) list_jobs(p, c, count);
  if (on_host) p.out.host_pairs[atomicAdd(&c.host_pairs, 1)] = pair;
  if (__syncthreads_or(on_host)) export_tokens(p, c);
  if (!real) return;
  if (p.log) p.log[pair] = (place - HIT) * MAX_EXPERTS + id;
  if (!on_host) p.out.pairs[c.firsts[leader] + rank] = pair;
  if (pair >= c.hit_jobs) p.out.hit_jobs[pair] = {};
  if (pair >= c.gathered_jobs) p.out.gathered_jobs[pair] = {};
  if (pair >= c.all_jobs) p.out.all_jobs[pair] = {};
  if (pair == 0) p.out.counts[1] = c.host_pairs;
}
