// What the matrix products have in common. One launch multiplies some rows of input by up to
// MAX_MATRICES matrices, either dense ones or those of each job's expert. See product.go.
#pragma once

#include "common.cuh"

constexpr int MAX_MATRICES = 4;
constexpr int TILE_TOKENS = 64;  // the most pairs in a job

// A job is some consecutive pairs of one expert: pairs[first], and so on. Between an expert's
// products, their rows lie in scratch memory from row `packed` on.
struct Job {
  uint64_t slot;
  int first;
  uint16_t count, packed;
};

// Says in which row of an array a job's pair has its values.
struct RowMap {
  const int* pairs;  // optional: 0, 1, 2, ...
  int divisor;       // the row is pair / divisor, or if this is zero, the packed one

  DEVICE int row(const Job& job, int i) const {
    if (!divisor) return job.packed + i;
    return (unsigned)(pairs ? pairs[job.first + i] : job.first + i) / divisor;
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

template <class T>
DEVICE const T* global_at(uint64_t address) {
  return static_cast<const T*>(__cvta_global_to_generic(address));
}

struct Matrix {
  uint64_t data, bias;  // from the job's slot
  float* out;
  int type, rows, row_bytes;
  int biased;
  int share;  // in a vector product, rows for each block; in a tiled one, for all its blocks

  DEVICE const uint8_t* row(const Job& job, int r) const {
    return global_at<uint8_t>(job.slot + data) + (size_t)r * row_bytes;
  }

  DEVICE float bias_of(const Job& job, int r) const { return biased ? global_at<float>(job.slot + bias)[r] : 0; }
};

// The part of a tiled product that one block computes.
struct Tile {
  Job job;
  int matrix, first_row;
};

struct TiledProduct {
  Matrix matrices[MAX_MATRICES];
  const void* x;
  const float* scales;  // of x's rows, if they are halves
  int cols, x_stride;
  int row_tiles;  // of all the matrices together
  int back;       // the sum runs over the matrix's rows, and the outputs are its columns
  int accumulate;
  TileWork work;

  // Neighbouring blocks share their tokens, and the next ones their weights, so both stay in L2.
  template <int ROWS>
  DEVICE Tile tile() const {
    int m = 0, row = blockIdx.x % row_tiles * ROWS;
    for (; row >= matrices[m].share; m++) row -= matrices[m].share;
    return {work.job(blockIdx.x / row_tiles, TILE_TOKENS), m, row};
  }
};
