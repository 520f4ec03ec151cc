// The operands of a matrix product, laid out in the order in which the kernels read them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "layout.h"
#include "memory.h"

namespace asyncspec {

enum class Dtype { int8, bfloat16, float16, float32, levels };

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr size_t size_of(Dtype dtype) { return dtype == Dtype::int8 ? 1 : dtype == Dtype::float32 ? 4 : 2; }

constexpr int kGroup = 64;  // inputs that share a weight scale
constexpr int kBlock = 32;  // outputs in one task of a product; also the tokens in one word of a mask

// Weights, in blocks of outputs. A block is a row of panels, each two vectors wide, and a panel is a column of groups:
//   int8:   [bfloat16 scale of each output] [pair of inputs][output][2]
//   others: [input][output]
// Each group of int8 weights, and of their inputs, has been transformed by `hadamard` of kernels/vectors.h.
// A block of levels has no panels. It is a row of chunks; see Layout.
struct Matrix {
  Matrix() = default;
  Matrix(Dtype dtype, const Layout& layout, int inputs, int outputs)
      : dtype(dtype),
        layout(layout),
        starts(layout.starts()),
        range(layout.range()),
        inputs(inputs),
        outputs(outputs),
        groups(divide_up(inputs, kGroup)),
        blocks(divide_up(outputs, kBlock)) {
    const size_t group_bytes = kGroup * size_of(dtype) + (dtype == Dtype::int8 ? sizeof(Bfloat16) : 0);
    block_bytes =
        kBlock * (dtype == Dtype::levels ? sizeof(uint32_t) * layout.words(groups * kGroup) : group_bytes * groups);
  }

  size_t bytes() const { return block_bytes * blocks; }
  std::byte* block(int index) const { return data + index * block_bytes; }
  bool takes_inputs_as(const Matrix& other) const {
    return dtype == other.dtype && layout == other.layout && order == other.order;
  }

  Dtype dtype = Dtype::int8;
  Layout layout;                          // of levels
  std::array<int, kFields + 1> starts{};  // of the layout, as is the range
  Range range = Range::any;
  std::vector<int> order;  // empty, or the input that each column of weights multiplies
  int inputs = 0;
  int outputs = 0;
  int groups = 0;
  int blocks = 0;
  size_t block_bytes = 0;
  int first_output = 0;          // where its results start in a row that it shares with other matrices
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

constexpr int kLevelRows = 6;  // in a tile; their integer sums and their float totals fill the registers
constexpr int kPiece = 16;

// Inputs for levels. Those of one span have one scale, and only the span's first piece has the other fields set.
struct alignas(32) Piece {
  int8_t values[kPiece];
  float scale;
  float sum;      // of the scaled values
  int32_t start;  // of the integer sum, which takes the layout's zero off every level; see isa/x86.h
};

// Input rows as [tile][group][row of the tile][input]: int16 with a scale per row for int8 weights, pieces for levels,
// otherwise float. The first two take the same room, so they may be mixed, by tiles.
struct Activations {
  // `add_tiles` must then cover the rows.
  void reset(int rows, const Matrix& matrix) {
    groups = matrix.groups;
    values.reserve(size_t(rows) * groups * kGroup * sizeof(float));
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

  template <class T, int kInputs = 1>  // that one T holds
  T* tile(int index) const {
    return reinterpret_cast<T*>(values.data()) + size_t(starts[index]) * groups * (kGroup / kInputs);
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
