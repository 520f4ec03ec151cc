#include "packer.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <stdexcept>

namespace asyncspec {
namespace {

std::runtime_error damaged(const Weight& weight) {
  return std::runtime_error(weight.name + " is unreadable, or holds a number that is not finite");
}

// Gives a weight's rows, each in one piece. Several threads may call `read` at once.
class RowReader {
 public:
  explicit RowReader(const Weight& weight) : weight_(weight), size_(size_of(weight.dtype)) {
    if (weight.column_stride == 1 && (weight.row_stride == weight.columns || weight.rows == 1)) return;
    // The rows are scattered, as in a transposed tensor, so every few of them would need nearly all of its bytes.
    span_.resize(((weight.rows - 1) * weight.row_stride + (weight.columns - 1) * weight.column_stride + 1) * size_);
    if (!read_bytes(0, span_.size(), span_.data())) throw damaged(weight);
  }

  size_t row_bytes() const { return weight_.columns * size_; }

  bool read(int first, int count, std::byte* rows) const {
    if (span_.empty()) return read_bytes(first * row_bytes(), count * row_bytes(), rows);
    size_ == 2 ? gather<2>(first, count, rows) : gather<4>(first, count, rows);
    return true;
  }

 private:
  template <size_t kSize>
  void gather(int first, int count, std::byte* rows) const {
    for (int64_t column = 0; column < weight_.columns; ++column) {
      for (int64_t row = 0; row < count; ++row) {
        const int64_t index = (first + row) * weight_.row_stride + column * weight_.column_stride;
        std::memcpy(rows + (row * weight_.columns + column) * kSize, &span_[index * kSize], kSize);
      }
    }
  }

  bool read_bytes(size_t skip, size_t size, std::byte* target) const {
    for (size_t done = 0; done < size;) {
      const ssize_t got = pread(weight_.file, target + done, size - done, weight_.offset + skip + done);
      if (got < 0 && errno == EINTR) continue;
      if (got <= 0) return false;
      done += got;
    }
    return true;
  }

  const Weight& weight_;
  const size_t size_;
  std::vector<std::byte> span_;
};

}  // namespace

Matrix Packer::stack(const std::vector<Linear>& parts, bool quantized) {
  Matrix matrix = allocate(parts, quantized);
  int first = 0;
  for (const Linear& part : parts) {
    pack(matrix, part, [&](int output) { return first + output; });
    first += part.weight.rows;
  }
  return matrix;
}

Matrix Packer::interleave(const Linear& gate, const Linear& up, bool quantized) {
  constexpr int kHalf = kBlock / 2;
  Matrix matrix = allocate({gate, up}, quantized);
  pack(matrix, gate, [](int output) { return output + output / kHalf * kHalf; });
  pack(matrix, up, [](int output) { return output + output / kHalf * kHalf + kHalf; });
  return matrix;
}

std::vector<float> Packer::vector(const Weight& weight) const {
  const RowReader reader(weight);
  std::vector<std::byte> bytes(reader.row_bytes());
  std::vector<float> values(weight.columns);
  if (!reader.read(0, 1, bytes.data()) || !kernels_.widen(weight.dtype, bytes.data(), weight.columns, values.data())) {
    throw damaged(weight);
  }
  return values;
}

Matrix Packer::allocate(const std::vector<Linear>& parts, bool quantized) {
  Dtype exact = parts[0].weight.dtype;
  int outputs = 0;
  for (const Linear& part : parts) {
    outputs += part.weight.rows;
    if (part.weight.dtype != exact) exact = Dtype::float32;
  }
  Matrix matrix(quantized ? Dtype::int8 : exact, parts[0].weight.columns, outputs);
  matrix.data = memory_.take(matrix.bytes());
  return matrix;
}

template <class Place>
void Packer::pack(Matrix& matrix, const Linear& part, const Place& place_of) {
  const Weight& weight = part.weight;
  const RowReader reader(weight);
  const size_t row_bytes = reader.row_bytes();
  std::vector<std::vector<std::byte>> chunks(pool_.threads(), std::vector<std::byte>(kBlock * row_bytes));
  std::vector<std::vector<float>> widened(pool_.threads(), std::vector<float>(matrix.groups * kGroup));
  std::atomic<bool> intact = true;
  pool_.for_each(divide_up(weight.rows, kBlock), [&](int task, int thread) {
    const int first = task * kBlock, count = std::min(kBlock, weight.rows - first);
    float* weights = widened[thread].data();
    if (!reader.read(first, count, chunks[thread].data())) intact = false;
    for (int row = 0; row < count; ++row) {
      if (!kernels_.widen(weight.dtype, &chunks[thread][row * row_bytes], matrix.inputs, weights)) intact = false;
      kernels_.pack(matrix, place_of(first + row), weights);
    }
  });
  if (!intact) throw damaged(weight);

  if (!part.bias) return;
  const std::vector<float> bias = vector(*part.bias);
  matrix.bias.resize(matrix.blocks * kBlock);
  for (int output = 0; output < weight.rows; ++output) matrix.bias[place_of(output)] = bias[output];
}

}  // namespace asyncspec
