// The first work of a CachedExperts: one block, with a thread for each pair, looks the experts up and
// leaves a Dispatch. It has two warps at least if any expert may be missing.
#pragma once

#include "cached.cuh"

constexpr int MAX_EXPERTS = 4096;
constexpr int HIT = -2, ON_HOST = -1;  // the places that are no victim's index

// The twin of kernel.NewEntry.
DEVICE int entry(int expert, int place) { return (place - HIT) * MAX_EXPERTS + expert; }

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

// The block's shared memory. The first pair that chose an expert leads the others.
template <int PAIRS>
struct Choices {
  Address slots[PAIRS];
  int ids[PAIRS], places[PAIRS];
  int firsts[PAIRS];  // by leader, its first row
  unsigned used[PAIRS];
  int gathered[PAIRS];            // leaders, in the order in which they take victims
  unsigned missed[PAIRS / WARP];  // a bit for each leader that has no slot
  int packed, jobs, later_jobs, host_pairs;

  Split split;
  int victim_count, next_victim;
  Victim victims[WARP];  // from the next on

  DEVICE int victim_after(int n) const { return next_victim + n - (next_victim + n < victim_count ? 0 : victim_count); }
};

// Asks L2 for the tables, before the kernel's inputs are ready.
DEVICE void prefetch_tables(const DispatchParams& p) {
  prefetch_slots(p.slots);
  if (threadIdx.x >= WARP) return;
  if (p.victims) prefetch(p.victims->victims + fresh(&p.victims->next) + 2 * threadIdx.x);  // a stale index does no harm
  if (p.host.split) prefetch(p.host.split), prefetch(p.host.used + 8 * threadIdx.x);
}

// The last warp reads what does not depend on the ids, while the first finds those.
template <int PAIRS>
DEVICE void prepare_dispatch(const DispatchParams& p, Choices<PAIRS>& c) {
  constexpr int WORDS = sizeof(Split) / sizeof(int);
  const int lane = threadIdx.x - (blockDim.x - WARP);
  if (lane == 0) c.packed = c.jobs = c.later_jobs = c.host_pairs = 0;
  if (lane < 0 || !p.victims) return;
  const int count = fresh(&p.victims->count), next = fresh(&p.victims->next);
  const int word = p.host.split && lane < WORDS ? fresh(reinterpret_cast<int*>(p.host.split) + lane) : 1;  // or else it is late
  if (lane < count) {
    const Victim& v = p.victims->victims[next + lane - (next + lane < count ? 0 : count)];
    c.victims[lane] = {fresh(&v.slot), fresh(&v.owner)};
  }
  if (lane < WORDS) reinterpret_cast<int*>(&c.split)[lane] = word;
  if (lane == 0) c.victim_count = count, c.next_victim = next;
}

// One of so many threads copies a token to the host. It must fence before the log is stored.
DEVICE void export_token(const DispatchParams& p, size_t token, int thread, int threads) {
#pragma unroll 8
  for (int i = thread; i < p.width; i += threads) p.host.x[token * p.width + i] = __ldcg(p.x + token * p.width + i);
}

// Copies the tokens that have a pair on the host there.
DEVICE void export_tokens(const DispatchParams& p, const int* places) {
#pragma unroll 1
  for (int token = 0; token * p.top_k < p.pairs; token++) {
    bool wanted = false;
    for (int k = 0; k < p.top_k; k++) wanted |= places[token * p.top_k + k] == ON_HOST;
    if (wanted) export_token(p, token, threadIdx.x, blockDim.x);
  }
  __threadfence_system();
  __syncthreads();
}

// Returns how many of the misses are to be gathered.
DEVICE int divide(const DispatchParams& p, const Split& split, int misses) {
  if (split.late) return misses;
  const int m = min(misses, SPLIT_MISSES), credit = split.credit + split.gathered[m] * misses / m;
  if (threadIdx.x == 0) p.host.split->credit = credit % SPLIT_UNIT;
  return credit / SPLIT_UNIT;
}

// Returns how many misses come before the thread's own.
template <int PAIRS>
DEVICE int rank_miss(const Choices<PAIRS>& c, int pairs) {
  const unsigned own = c.used[threadIdx.x];
  int rank = 0;
#pragma unroll 1
  for (int word = 0; word * WARP < pairs; word++) {
#pragma unroll 1
    for (unsigned bits = c.missed[word]; bits; bits &= bits - 1) {
      const int other = word * WARP + __ffs(bits) - 1;
      rank += c.used[other] > own || (c.used[other] == own && other < threadIdx.x);
    }
  }
  return rank;
}

// The first warp gives each expert that is gathered the next victim that holds none of the pairs' experts.
template <int PAIRS>
DEVICE void take_victims(const DispatchParams& p, Choices<PAIRS>& c, int gathered) {
  int tried = 0;
#pragma unroll 1
  for (int taken = 0; taken < gathered; tried++) {
    if (tried == c.victim_count) __trap();  // the list is too short
    const int place = c.victim_after(tried);
    Victim& victim = p.victims->victims[place];
    const Victim was = tried < WARP ? c.victims[tried] : Victim{fresh(&victim.slot), fresh(&victim.owner)};
    bool needed = false;
    for (int i = threadIdx.x; i < p.pairs; i += WARP) needed |= was.owner == p.slots + c.ids[i];
    if (__any_sync(ALL_LANES, needed)) continue;
    const int leader = c.gathered[taken++];
    if (threadIdx.x == 0) {
      if (was.owner) *was.owner = 0;
      victim.owner = p.slots + c.ids[leader];
      p.slots[c.ids[leader]] = c.slots[leader] = was.slot;
      c.places[leader] = place;
    }
  }
  if (threadIdx.x == 0) c.jobs = gathered, p.victims->next = c.victim_after(tried);
}

// Lists a leader's jobs. If its expert is gathered, the first goes at its rank. The order of the others
// and of their rows depends on timing, but no result does.
template <int PAIRS>
DEVICE void list_jobs(const DispatchParams& p, Choices<PAIRS>& c, int count, int rank) {
  const int pair = threadIdx.x, first = c.firsts[pair] = atomicAdd(&c.packed, count);
  const bool hit = c.places[pair] == HIT;
#pragma unroll 1
  for (int done = 0; done < count; done += p.job_size) {
    const Job job{c.slots[pair], first + done, (uint16_t)min(p.job_size, count - done), (uint16_t)(first + done)};
    if (hit || done == 0) {
      const int j = hit ? atomicAdd(&c.jobs, 1) : rank;
      p.out.jobs[j] = job, p.out.sources[j] = hit ? nullptr : p.sources + c.ids[pair] * p.pieces;
    } else {
      p.out.later_jobs[atomicAdd(&c.later_jobs, 1)] = job;
    }
  }
}

// One warp does it all for the pairs of one token, and reports so, if none misses. That takes a third of
// the time of dispatch_pairs.
DEVICE bool dispatch_hits(const DispatchParams& p, const int* ids) {
  const int pair = threadIdx.x, id = ids[min(pair, p.pairs - 1)];
  const Address slot = fresh(p.slots + id);
  const unsigned step = p.host.split ? fresh(&p.host.split->step) : 0;
  if (p.pairs > WARP || __any_sync(ALL_LANES, !slot)) return false;
  if (pair < p.pairs) {
    p.out.jobs[pair] = {slot, pair, 1, (uint16_t)pair}, p.out.sources[pair] = nullptr, p.out.pairs[pair] = pair;
    if (p.host.split) p.host.used[id] = step;
    p.log[pair] = entry(id, HIT);
  }
  if (pair == 0) *p.out.host_count = 0;
  return true;
}

// Follows prepare_dispatch. If the tokens have been `exported`, the host has them all already.
template <int PAIRS>
DEVICE void dispatch_pairs(const DispatchParams& p, Choices<PAIRS>& c, const int* ids, bool exported) {
  const int pair = threadIdx.x;
  const bool real = pair < p.pairs;
  int id = -1;
  Address slot = 0;
  if (real) {
    id = ids[pair], slot = fresh(p.slots + id);
    if (p.sources) prefetch(p.sources + id * p.pieces);
    c.used[pair] = p.host.split ? fresh(p.host.used + id) : 0;
    c.ids[pair] = id, c.slots[pair] = slot, c.places[pair] = slot ? HIT : ON_HOST;
  }
  __syncthreads();

  int leader = pair, earlier = 0, count = 0;  // among the pairs of this expert
  for (int i = p.pairs - 1; i >= 0 && real; i--)
    if (c.ids[i] == id) leader = i, earlier += i < pair, count++;
  const bool leads = real && leader == pair, misses = leads && !slot;
  if (leads && p.host.split) p.host.used[id] = c.split.step;
  const unsigned missed = __ballot_sync(ALL_LANES, misses);
  if (real && pair % WARP == 0) c.missed[pair / WARP] = missed;
  int rank = 0;
  if (const int all_misses = __syncthreads_count(misses)) {
    if (misses) c.gathered[rank = rank_miss(c, p.pairs)] = pair;
    __syncthreads();
    if (pair < WARP) take_victims(p, c, divide(p, c.split, all_misses));
    __syncthreads();
  }

  const int place = real ? c.places[leader] : HIT;
  const bool on_host = place == ON_HOST;
  if (real && !leads) c.places[pair] = place;
  if (leads && !on_host) list_jobs(p, c, count, rank);
  if (on_host) p.out.host_pairs[atomicAdd(&c.host_pairs, 1)] = pair;
  if (__syncthreads_or(on_host) && !exported) export_tokens(p, c.places);
  if (!real) return;
  if (p.log) p.log[pair] = entry(id, place);
  if (!on_host) p.out.pairs[c.firsts[leader] + earlier] = pair;
  if (pair >= c.jobs) p.out.jobs[pair] = {}, p.out.sources[pair] = nullptr;
  if (pair >= c.later_jobs) p.out.later_jobs[pair] = {};
  if (pair == 0) *p.out.host_count = c.host_pairs;
}
