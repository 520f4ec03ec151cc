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
  std::vector<int> starts = {0};
  for (const Linear& part : parts) starts.push_back(starts.back() + part.weight.rows);
  return pack(parts, quantized, [&](int part, int block) {
    const int begin = std::max(starts[part], block * kBlock), end = std::min(starts[part + 1], (block + 1) * kBlock);
    return Stretch{begin - starts[part], end - begin, begin % kBlock};
  });
}

Matrix Packer::interleave(const Linear& gate, const Linear& up, bool quantized) {
  constexpr int kHalf = kBlock / 2;
  return pack({gate, up}, quantized, [&](int part, int block) {
    return Stretch{block * kHalf, std::min(kHalf, gate.weight.rows - block * kHalf), part * kHalf};
  });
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

template <class Layout>
Matrix Packer::pack(const std::vector<Linear>& parts, bool quantized, const Layout& stretch_of) {
  Matrix matrix = allocate(parts, quantized);
  std::vector<RowReader> readers;
  std::vector<std::vector<float>> biases;
  for (const Linear& part : parts) {
    readers.emplace_back(part.weight);
    biases.push_back(part.bias ? vector(*part.bias) : std::vector<float>());
    if (part.bias) matrix.bias.resize(matrix.blocks * kBlock);
  }
  const size_t stride = matrix.groups * kGroup, room = kBlock * stride;
  chunks_.reserve(pool_.threads() * room * sizeof(float));
  widened_.reserve(pool_.threads() * room);

  std::atomic<const Weight*> bad = nullptr;
  pool_.for_each(matrix.blocks, [&](int block, int thread) {
    std::byte* chunk = chunks_.data() + thread * room * sizeof(float);
    float* weights = widened_.data() + thread * room;
    if (block == matrix.blocks - 1 || matrix.inputs % kGroup) std::fill_n(weights, room, 0.f);
    for (int index = 0; index < std::ssize(parts); ++index) {
      const Weight& weight = parts[index].weight;
      const auto [first, count, place] = stretch_of(index, block);
      if (count > 0 && !readers[index].read(first, count, chunk)) bad = &weight;
      for (int row = 0; row < count; ++row) {
        const std::byte* source = chunk + row * readers[index].row_bytes();
        if (!kernels_.widen(weight.dtype, source, matrix.inputs, weights + (place + row) * stride)) bad = &weight;
        if (parts[index].bias) matrix.bias[block * kBlock + place + row] = biases[index][first + row];
      }
    }
    kernels_.pack(matrix, block, weights);
  });
  if (bad) throw damaged(*bad);
  return matrix;
}

}  // namespace asyncspec
