#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace asyncspec {

// How some weights are read, and how they are to be held. Those of one form can share a Matrix.
struct Form {
  Dtype stored;
  Encoding encoding{};  // if they are stored as levels
  Dtype packed;
  Layout layout{};  // if they are packed as levels; that of the encoding, if there is one
  std::vector<int> order;

  bool operator==(const Form&) const = default;
};

struct Table {
  std::string name;
  int rows, columns;
  Form form;
  // Fills the bytes with some rows, or throws. Several threads call it at once.
  std::function<void(int first, int count, std::span<std::byte> bytes)> read;
  std::vector<float> bias;  // empty for none
};

// Reads weights into the form that the kernels use, a few rows at a time, so that loading needs little extra memory.
// Throws std::runtime_error if one is not finite.
class Packer {
 public:
  // Unless it `fills` them, the matrices' memory is left for the caller to fill.
  Packer(const Kernels& kernels, Pool& pool, Arena& memory, bool fills = true)
      : kernels_(kernels), pool_(pool), memory_(memory), fills_(fills) {}

  // The outputs of one part follow those of the last. Neighbours of one form share a matrix.
  std::vector<Matrix> stack(std::span<const Table> parts);
  Matrix single(const Table& table) { return stack({&table, 1})[0]; }

  // The two, which have one form, alternate by half blocks, for Epilogue::gate.
  Matrix interleave(const Table& gate, const Table& up);

 private:
  // Consecutive outputs of one part, and where the first is in a block.
  struct Stretch {
    int first, count, place;
  };
  // What a block holds of a part.
  using Arrangement = std::function<Stretch(int part, int block)>;

  Matrix pack(std::span<const Table> parts, const Arrangement& stretch_of);
  void fill(const Matrix& matrix, std::span<const Table> parts, const Arrangement& stretch_of);
  bool convert(const Matrix& matrix, int block, const Form& form, const std::byte* rows, int thread);

  const Kernels& kernels_;
  Pool& pool_;
  Arena& memory_;
  const bool fills_;
  size_t room_ = 0;                            // for each thread, in floats
  Buffer<float> stored_, repacked_, widened_;  // a block's rows
};

}  // namespace asyncspec
