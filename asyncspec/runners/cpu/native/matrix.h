// The operands of a matrix product, laid out in the order in which the kernels read them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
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
      : dtype(dtype),
        inputs(inputs),
        outputs(outputs),
        groups(divide_up(inputs, kGroup)),
        blocks(divide_up(outputs, kBlock)) {}

  size_t group_bytes() const { return kGroup * size_of(dtype) + (dtype == Dtype::int8 ? sizeof(Bfloat16) : 0); }
  size_t block_bytes() const { return group_bytes() * groups * kBlock; }
  size_t bytes() const { return block_bytes() * blocks; }
  std::byte* block(int index) const { return data + index * block_bytes(); }

  Dtype dtype = Dtype::int8;
  int inputs = 0;
  int outputs = 0;
  int groups = 0;
  int blocks = 0;
  std::byte* data = nullptr;     // owned by an Arena
  const Matrix* next = nullptr;  // the one that is multiplied after this
  std::vector<float> bias;       // empty, or one for each output of each block
  float scale = 1;               // of the results, bias included
  float cap = 0;                 // unless it is 0, a scaled result x becomes cap * tanh(x / cap)
};

// Splits `count` items into the fewest tiles of at most `limit`, as evenly as possible.
struct Tiling {
  Tiling(int count, int limit) : count(count), tiles(divide_up(count, limit)) {}

  int begin(int64_t tile) const { return static_cast<int>(tile * count / tiles); }
  int size(int tile) const { return begin(tile + 1) - begin(tile); }

  int count;
  int tiles;
};

struct Tiles {
  int first, count;
};

// Input rows as [tile][group][row of the tile][input]: int16 with a scale per row for int8 weights, otherwise float.
struct Activations {
  // `add_tiles` must then cover the rows.
  void reset(int rows, const Matrix& matrix) {
    groups = matrix.groups;
    values.reserve(size_t(rows) * groups * kGroup * (matrix.dtype == Dtype::int8 ? sizeof(int16_t) : sizeof(float)));
    scales.resize(rows);
    starts.assign(1, 0);
    tile_of.clear();
  }

  // Splits the next rows into tiles of at most `limit`.
  Tiles add_tiles(int rows, int limit) {
    const Tiling tiling(rows, limit);
    const Tiles added{int(starts.size()) - 1, tiling.tiles};
    for (int tile = 0; tile < tiling.tiles; ++tile) {
      tile_of.insert(tile_of.end(), tiling.size(tile), added.first + tile);
      starts.push_back(int(tile_of.size()));
    }
    return added;
  }

  int rows_in(int tile) const { return starts[tile + 1] - starts[tile]; }

  template <class T>
  T* tile(int index) const {
    return reinterpret_cast<T*>(values.data()) + size_t(starts[index]) * groups * kGroup;
  }

  int groups = 0;
  Buffer<std::byte> values;
  std::vector<float> scales;  // of each row
  std::vector<int> starts;    // the first row of each tile, and the end of the last
  std::vector<int> tile_of;   // each row
};

// See models/architecture.py.
struct Activation {
  float slope = 1, cubic = 0, limit = std::numeric_limits<float>::infinity(), offset = 0;
};

// What a product does with each block of its results.
enum class Epilogue {
  store,
  add,
  add_share,    // adds them as the row's Share says
  gate,         // stores the activation of their first half, as the gate, and their second half
  gate_output,  // stores the activation of them, as the gate, and of what the output held
};

// The row of the output that a row of an expert's results belongs to, and its weight there.
struct Share {
  int row;
  float weight;
};

struct Product {
  const Activations& input;
  Tiles tiles;
  const Matrix& matrix;
  Epilogue epilogue;
  Activation activation;
  const Rows& output;
  const Share* shares = nullptr;
};

}  // namespace asyncspec
