// What the matrix products have in common. One launch multiplies some rows of input by up to
// MAX_MATRICES matrices, either dense ones or those of each job's expert. See product.go.
#pragma once

#include "bytes.cuh"

constexpr int MAX_MATRICES = 8;  // a delta net has four inputs, and each may have an adapter
constexpr int TILE_TOKENS = 64;  // the most pairs in a job

// A job is some consecutive pairs of one expert: pairs[first], and so on. Between an expert's
// products, their rows lie in scratch memory from row `packed` on.
struct Job {
  Address slot;
  int first;
  uint16_t count, packed;
};

// Says in which row of an array a job's pair has its values.
struct RowMap {
  const int* pairs;  // optional: 0, 1, 2, ...; it may be read as soon as the job may
  int divisor;       // the row is pair / divisor, or if this is zero, the packed one

  DEVICE int row(const Job& job, int i) const {
    if (!divisor) return job.packed + i;
    return (unsigned)(pairs ? __ldcg(pairs + job.first + i) : job.first + i) / divisor;
  }
};

template <int MAX_JOBS>
struct Work {
  RowMap from, to;
  int tokens;  // if positive, the matrices are dense, and jobs are cut from this many tokens
  Job jobs[MAX_JOBS];

  DEVICE Job job(int j, int size) const {
    return tokens ? Job{0, j * size, (uint16_t)min(size, tokens - j * size), 0} : jobs[j];
  }
};

using TileWork = Work<128>;

// An array with a line for each 2^shift rows of a matrix.
struct Table {
  Address start;
  unsigned line_bytes, shift;

  DEVICE Address line(unsigned row) const { return start + (row >> shift) * line_bytes; }
};

struct Matrix {
  Address data, bias;  // from the job's slot, as the scales are
  Table scales;        // its lines are empty unless the format keeps them apart
  float* out;
  int type, rows, row_bytes;
  int biased;
  int blocks, share;  // so many blocks of each job have so many of its outputs each

  DEVICE Address row(const Job& job, int r) const { return job.slot + data + (size_t)r * row_bytes; }
  DEVICE Address line(const Job& job, int r) const { return job.slot + scales.line(r); }
  DEVICE WeightRow weights(const Job& job, int r) const { return {row(job, r), line(job, r)}; }
  DEVICE Address bias_at(const Job& job, int r) const { return job.slot + bias + 4 * r; }
  DEVICE float bias_of(const Job& job, int r) const { return biased ? read<float>(bias_at(job, r)) : 0; }
};

// Where the outputs of a block start.
struct Share {
  int matrix, first;
};

DEVICE Share share_of(const Matrix (&matrices)[MAX_MATRICES], int block) {
  int m = 0;
#pragma unroll
  for (int i = 0; i < MAX_MATRICES - 1; i++)
    if (m == i && block >= matrices[i].blocks) block -= matrices[m++].blocks;
  return {m, block * matrices[m].share};
}

// The part of a tiled product that one block computes.
struct Tile : Share {
  Job job;
};

struct TiledProduct {
  Matrix matrices[MAX_MATRICES];
  const void* x;
  const float* scales;  // of x's rows, if they are halves
  int cols, x_stride;
  int blocks;     // for each job
  int back;       // the sum runs over the matrix's rows, and the outputs are its columns
  int accumulate;
  TileWork work;

  // Neighbouring blocks share their tokens, and the next ones their weights, so both stay in L2.
  DEVICE Tile tile() const { return {share_of(matrices, blockIdx.x % blocks), work.job(blockIdx.x / blocks, TILE_TOKENS)}; }
};
