// The operands of a matrix product, laid out in the order in which the kernels read them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "memory.h"

namespace asyncspec {

enum class Dtype { int8, bfloat16, float16, float32 };

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr size_t size_of(Dtype dtype) { return dtype == Dtype::int8 ? 1 : dtype == Dtype::float32 ? 4 : 2; }

constexpr int kGroup = 64;  // inputs that share a weight scale
constexpr int kBlock = 32;  // outputs in one task of a product; also the tokens in one word of a mask

// Weights, in blocks of outputs. A block is a row of panels, each two vectors wide, and a panel is a column of groups:
//   int8:   [bfloat16 scale of each output] [pair of inputs][output][2]
//   others: [input][output]
// Each group of int8 weights, and of their inputs, has been transformed by `hadamard` of kernels/vectors.h.
struct Matrix {
  Matrix() = default;
  Matrix(Dtype dtype, int inputs, int outputs)
      : dtype(dtype), inputs(inputs), groups(divide_up(inputs, kGroup)), blocks(divide_up(outputs, kBlock)) {}

  size_t group_bytes() const { return kGroup * size_of(dtype) + (dtype == Dtype::int8 ? sizeof(Bfloat16) : 0); }
  size_t block_bytes() const { return group_bytes() * groups * kBlock; }
  size_t bytes() const { return block_bytes() * blocks; }
  std::byte* block(int index) const { return data + index * block_bytes(); }

  Dtype dtype = Dtype::int8;
  int inputs = 0;
  int groups = 0;
  int blocks = 0;
  std::byte* data = nullptr;     // owned by Weights
  const Matrix* next = nullptr;  // the one that is multiplied after this
  std::vector<float> bias;       // empty, or one for each output of each block
};

// Splits `count` items into the fewest tiles of at most `limit`, as evenly as possible.
struct Tiling {
  Tiling(int count, int limit) : count(count), tiles(divide_up(count, limit)) {}

  int begin(int64_t tile) const { return static_cast<int>(tile * count / tiles); }
  int size(int tile) const { return begin(tile + 1) - begin(tile); }
  int tile_of(int64_t item) const { return static_cast<int>(((item + 1) * tiles - 1) / count); }

  int count;
  int tiles;
};

// Input rows as [tile][group][row of the tile][input]: int16 with a scale per row for int8 weights, otherwise float.
struct Activations {
  void reshape(int rows, int tile_rows, const Matrix& matrix) {
    tiling = Tiling(rows, tile_rows);
    groups = matrix.groups;
    values.reserve(size_t(rows) * groups * kGroup * (matrix.dtype == Dtype::int8 ? sizeof(int16_t) : sizeof(float)));
    scales.resize(rows);
  }

  template <class T>
  T* tile(int index) const {
    return reinterpret_cast<T*>(values.data()) + size_t(tiling.begin(index)) * groups * kGroup;
  }

  Tiling tiling{1, 1};
  int groups = 0;
  Buffer<std::byte> values;
  std::vector<float> scales;
};

// What a product does with each block of its results.
enum class Epilogue {
  store,
  add,
  gate,  // stores silu(first half) * second half
};

struct Product {
  const Activations& input;
  const Matrix& matrix;
  Epilogue epilogue;
  const Rows& output;
};

}  // namespace asyncspec
