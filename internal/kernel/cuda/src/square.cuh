// Products in float32 of matrices with any strides, in global or shared memory. A block of THREADS makes
// a square of the result.
#pragma once

#include "common.cuh"

constexpr int SIDE = 64, SPREAD = 16, THREADS = SPREAD * SPREAD;

struct View {
  float* at;
  int rows, cols, row_step, col_step;

  DEVICE float& operator()(int row, int col) const { return at[(int64_t)row * row_step + (int64_t)col * col_step]; }
  DEVICE bool has(int row, int col) const { return row < rows && col < cols; }
  DEVICE float or_zero(int row, int col) const { return has(row, col) ? (*this)(row, col) : 0; }
  DEVICE View from(int row, int col) const { return {&(*this)(row, col), rows - row, cols - col, row_step, col_step}; }
  DEVICE View transposed() const { return {at, cols, rows, col_step, row_step}; }
};

// One head of some rows of an array of shape (any, heads, width).
DEVICE View head_view(float* array, int first, int rows, int heads, int head, int width) {
  return {array + ((size_t)first * heads + head) * width, rows, width, heads * width, 1};
}

// A square in shared memory. The padding spreads its columns over the banks too.
struct SharedSquare {
  float at[SIDE][SIDE + 1];
  DEVICE View view() { return {at[0], SIDE, SIDE, SIDE + 1, 1}; }
};

// The next SPREAD terms of SIDE sums. Element [k][i] has term k of sums i, i + SPREAD, and so on.
using Panel = float4[SPREAD][SPREAD + 1];

// Carries a thread's element of each panel of a matrix, whose rows are the sums. Neighbouring threads
// read neighbouring addresses.
struct PanelReader {
  View m;
  int row, term;
  float4 next;

  DEVICE PanelReader(View matrix, int terms) : m(matrix) {
    const int fast = threadIdx.x % SPREAD, slow = threadIdx.x / SPREAD;
    row = m.col_step == 1 ? slow : fast, term = m.col_step == 1 ? fast : slow;
    m.cols = terms;
    m = m.from(row, term);
    read();
  }

  DEVICE void read() { next = {m.or_zero(0, 0), m.or_zero(SPREAD, 0), m.or_zero(2 * SPREAD, 0), m.or_zero(3 * SPREAD, 0)}; }

  DEVICE void advance(Panel& panel) {
    panel[term][row] = next;
    m = m.from(0, SPREAD);
    read();
  }
};

// A square in registers. A thread has every SPREAD-th row and column, and SPREAD adjacent lanes share their rows.
struct Square {
  float at[4][4] = {};

  DEVICE static int row(int i) { return threadIdx.x / SPREAD + SPREAD * i; }
  DEVICE static int col(int j) { return threadIdx.x % SPREAD + SPREAD * j; }

  // Calls f(i, j) for each of the thread's elements.
  template <class F>
  DEVICE static void each(F f) {
#pragma unroll
    for (int n = 0; n < 16; n++) f(n / 4, n % 4);
  }

  // Adds the top left corner of a·b, over the terms that both have. Whoever wrote them has passed a barrier
  // since, and they may be overwritten as soon as this returns.
  DEVICE void add_product(View a, View b) {
    __shared__ Panel left, right;
    const int terms = min(a.cols, b.rows);
    PanelReader rows(a, terms), cols(b.transposed(), terms);
#pragma unroll 1
    for (int first = 0; first < terms; first += SPREAD) {
      rows.advance(left);
      cols.advance(right);
      __syncthreads();
#pragma unroll
      for (int k = 0; k < SPREAD; k++) {
        const float4 u = left[k][row(0)], v = right[k][col(0)];
        const float x[4] = {u.x, u.y, u.z, u.w}, y[4] = {v.x, v.y, v.z, v.w};
        each([&](int i, int j) { at[i][j] = fmaf(x[i], y[j], at[i][j]); });
      }
      __syncthreads();
    }
  }

  // Writes as much as fits to the top left corner of out, or adds it to that.
  DEVICE void store(View out, bool add = false) const {
    Square old;
    if (add) each([&](int i, int j) { old.at[i][j] = out.or_zero(row(i), col(j)); });
    each([&](int i, int j) {
      if (out.has(row(i), col(j))) out(row(i), col(j)) = old.at[i][j] + at[i][j];
    });
  }
};

DEVICE Square product(View a, View b) {
  Square s;
  s.add_product(a, b);
  return s;
}
