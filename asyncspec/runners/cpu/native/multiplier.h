#pragma once

#include <span>

#include "kernels.h"
#include "pool.h"

namespace asyncspec {

// Runs matrix products, and the work on rows around them, on a pool's threads.
class Multiplier {
 public:
  // `width` is the most inputs that any matrix has.
  Multiplier(const Kernels& kernels, Pool& pool, const Architecture& arch, int width)
      : kernels(kernels), pool(pool), arch_(arch), scratch_(width) {
    scratch_.reserve(2 * pool.threads());
  }

  // Calls `body(row, thread)`.
  template <class Body>
  void for_each_row(int rows, const Body& body) const {
    const Tiling tasks(rows, std::max(kTaskRows, rows / (kThreadTasks * pool.threads())));
    pool.for_each(tasks.tiles, [&](int task, int thread) {
      for (int row = tasks.begin(task), end = tasks.begin(task + 1); row < end; ++row) body(row, thread);
    });
  }

  // Normalizes the values, and makes them these rows of `input`.
  void set_input(std::span<const int> rows, const float* values, const Norm& norm, const Matrix& matrix, int thread) {
    float* scratch = scratch_[2 * thread];
    if (!norm.empty()) {
      kernels.rms_norm(values, norm.data(), matrix.inputs, arch_.norm_epsilon, scratch);
      values = scratch;
    }
    if (!matrix.order.empty()) {
      scratch = scratch_[2 * thread + 1];
      for (int i = 0; i < matrix.inputs; ++i) scratch[i] = values[matrix.order[i]];
      values = scratch;
    }
    if (matrix.inputs % kGroup) {  // what follows the values may be left from a wider layer
      std::memmove(scratch, values, matrix.inputs * sizeof(float));
      std::fill(scratch + matrix.inputs, scratch + matrix.groups * kGroup, 0.f);
      values = scratch;
    }
    kernels.set_input(input, matrix, rows, values, scratch);
  }

  Tiles add_tiles(int rows, const Matrix& matrix) {
    return input.add_tiles(rows, matrix.dtype == Dtype::levels ? kLevelRows : kernels.tile_rows);
  }

  // Makes `source(row)` the whole of `input`.
  template <class Source>
  Tiles set_inputs(int rows, const Source& source, const Norm& norm, const Matrix& matrix) {
    input.reset(rows, matrix);
    const Tiles tiles = add_tiles(rows, matrix);
    for_each_row(rows, [&](int row, int thread) { set_input({&row, 1}, source(row), norm, matrix, thread); });
    return tiles;
  }

  Product product(Tiles tiles, const Matrix& matrix, Epilogue epilogue, const Rows& target) const {
    return {input, tiles, matrix, epilogue, arch_.activation, target};
  }

  void multiply(int rows, const Rows& source, const Norm& norm, const Matrix& matrix, Epilogue epilogue,
                const Rows& target, const Share* shares = nullptr) {
    const Tiles tiles = set_inputs(rows, [&](int row) { return source[row]; }, norm, matrix);
    Product whole = product(tiles, matrix, epilogue, target);
    whole.shares = shares;
    pool.for_each(matrix.blocks,
                  [&](int block, int thread) { kernels.multiply(whole, block, block_after(matrix, block, thread)); });
  }

  // The weights that a thread will most likely need next: the following block of its share of this matrix or, at the
  // end of that share, the first block of its share of the next matrix.
  const std::byte* block_after(const Matrix& matrix, int block, int thread) const {
    return ends_share(block, matrix.blocks, thread) ? first_block(*matrix.next, thread) : matrix.block(block + 1);
  }

  bool ends_share(int task, int tasks, int thread) const {
    return task + 1 == pool.first_task(tasks, thread + 1) || task + 1 == tasks;
  }

  const std::byte* first_block(const Matrix& matrix, int thread) const {
    return matrix.block(pool.first_task(matrix.blocks, thread));
  }

  static constexpr int kThreadTasks = 4;  // tasks to aim for on each thread, so that all finish at about the same time

  const Kernels& kernels;
  Pool& pool;
  Activations input;

 private:
  static constexpr int kTaskRows = 2;  // rows in a task; fewer are not worth handing to another thread

  const Architecture& arch_;
  Rows scratch_;  // two rows for each thread
};

}  // namespace asyncspec
