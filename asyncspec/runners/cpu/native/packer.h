#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace asyncspec {

// A table of numbers in an open file. The caller has checked that it lies within its tensor.
struct Weight {
  std::string name;
  int file;
  int64_t offset;  // in bytes
  Dtype dtype;
  int rows, columns;
  int64_t row_stride, column_stride;  // in numbers
};

struct Linear {
  Weight weight;
  std::optional<Weight> bias;
};

// Reads weights into the form that the kernels use, a few rows at a time, so that loading needs little extra memory.
// Throws std::runtime_error if one is unreadable or not finite.
class Packer {
 public:
  Packer(const Kernels& kernels, Pool& pool, Arena& memory) : kernels_(kernels), pool_(pool), memory_(memory) {}

  // The outputs of one part follow those of the last. Unless it is `quantized`, the matrix holds them exactly.
  Matrix stack(const std::vector<Linear>& parts, bool quantized);

  // The two alternate by half blocks, for Epilogue::gate.
  Matrix interleave(const Linear& gate, const Linear& up, bool quantized);

  // `weight` has one row.
  std::vector<float> vector(const Weight& weight) const;

 private:
  // Consecutive outputs of one part, and where the first is in a block.
  struct Stretch {
    int first, count, place;
  };

  // `stretch_of(part, block)` says what the block holds of that part.
  template <class Layout>
  Matrix pack(const std::vector<Linear>& parts, bool quantized, const Layout& stretch_of);
  Matrix allocate(const std::vector<Linear>& parts, bool quantized);

  const Kernels& kernels_;
  Pool& pool_;
  Arena& memory_;
  Buffer<std::byte> chunks_;  // for each thread, a block's rows as the file has them
  Buffer<float> widened_;     // and as floats
};

}  // namespace asyncspec
