#include "packer.h"

#include <atomic>
#include <exception>
#include <stdexcept>

namespace asyncspec {
namespace {

size_t row_bytes(const Form& form, size_t columns) {
  return form.stored == Dtype::levels ? columns / form.encoding.size * form.encoding.bytes
                                      : columns * size_of(form.stored);
}

}  // namespace

std::vector<Matrix> Packer::stack(std::span<const Table> parts) {
  std::vector<Matrix> matrices;
  for (int first_output = 0; !parts.empty();) {
    std::vector<int> starts = {0};
    for (size_t i = 0; i < parts.size() && parts[i].form == parts[0].form; ++i) {
      starts.push_back(starts.back() + parts[i].rows);
    }
    matrices.push_back(pack(parts.first(starts.size() - 1), [&](int part, int block) {
      const int begin = std::max(starts[part], block * kBlock), end = std::min(starts[part + 1], (block + 1) * kBlock);
      return Stretch{begin - starts[part], end - begin, begin % kBlock};
    }));
    matrices.back().first_output = std::exchange(first_output, first_output + starts.back());
    parts = parts.subspan(starts.size() - 1);
  }
  return matrices;
}

Matrix Packer::interleave(const Table& gate, const Table& up) {
  constexpr int kHalf = kBlock / 2;
  return pack(std::array{gate, up}, [&](int part, int block) {
    return Stretch{block * kHalf, std::min(kHalf, gate.rows - block * kHalf), part * kHalf};
  });
}

Matrix Packer::pack(std::span<const Table> parts, const Arrangement& stretch_of) {
  const Form& form = parts[0].form;
  int outputs = 0;
  for (const Table& part : parts) outputs += part.rows;
  Matrix matrix(form.packed, form.layout, parts[0].columns, outputs);
  matrix.order = form.order;
  matrix.data = memory_.take(matrix.bytes());
  for (int index = 0; index < std::ssize(parts); ++index) {
    if (parts[index].bias.empty()) continue;
    matrix.bias.resize(matrix.blocks * kBlock);
    for (int block = 0; block < matrix.blocks; ++block) {
      const auto [first, count, place] = stretch_of(index, block);
      if (count > 0) std::copy_n(&parts[index].bias[first], count, &matrix.bias[block * kBlock + place]);
    }
  }
  if (fills_) fill(matrix, parts, stretch_of);
  return matrix;
}

void Packer::fill(const Matrix& matrix, std::span<const Table> parts, const Arrangement& stretch_of) {
  const size_t stride = row_bytes(parts[0].form, matrix.inputs);
  room_ = kBlock * round_up(matrix.inputs, kChunk);
  for (Buffer<float>* buffer : {&stored_, &repacked_, &widened_}) buffer->reserve(pool_.threads() * room_);

  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  pool_.for_each(matrix.blocks, [&](int block, int thread) {
    if (failed) return;
    try {
      std::byte* rows = reinterpret_cast<std::byte*>(stored_.data() + thread * room_);
      if (block == matrix.blocks - 1) std::fill_n(rows, kBlock * stride, std::byte{});
      std::string names;
      for (int index = 0; index < std::ssize(parts); ++index) {
        const auto [first, count, place] = stretch_of(index, block);
        if (count <= 0) continue;
        parts[index].read(first, count, {rows + place * stride, count * stride});
        if (!names.ends_with(parts[index].name)) names += (names.empty() ? "" : " or ") + parts[index].name;
      }
      if (!convert(matrix, block, parts[0].form, rows, thread)) {
        throw std::runtime_error(names + " holds a number that is not finite");
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

// Returns whether every weight is finite.
bool Packer::convert(const Matrix& matrix, int block, const Form& form, const std::byte* rows, int thread) {
  if (form.stored == Dtype::levels && form.packed == Dtype::levels) {
    return kernels_.repack(matrix, block, form.encoding, rows);
  }
  float* const weights = widened_.data() + thread * room_;
  const size_t stride = matrix.groups * kGroup;
  bool finite = true;
  if (form.stored == Dtype::levels) {
    Matrix levels(Dtype::levels, form.encoding.layout, matrix.inputs, kBlock);
    levels.data = reinterpret_cast<std::byte*>(repacked_.data() + thread * room_);
    finite = kernels_.repack(levels, 0, form.encoding, rows);
    for (int row = 0; row < kBlock; ++row) kernels_.unpack(levels, row, weights + row * stride);
  } else {
    for (int row = 0; row < kBlock; ++row) {
      finite &= kernels_.widen(form.stored, rows + row * row_bytes(form, matrix.inputs), matrix.inputs,
                               weights + row * stride);
    }
  }
  for (int row = 0; row < kBlock; ++row)
    std::fill(weights + row * stride + matrix.inputs, weights + (row + 1) * stride, 0.f);
  if (finite) kernels_.pack(matrix, block, weights);
  return finite;
}

}  // namespace asyncspec
