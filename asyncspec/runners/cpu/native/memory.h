#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <utility>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace asyncspec {

template <class T>
constexpr T divide_up(T value, T unit) {
  return (value + unit - 1) / unit;
}

template <class T>
constexpr T round_up(T value, T unit) {
  return divide_up(value, unit) * unit;
}

// Zeroed memory that costs nothing until it is touched, on huge pages where the system has them.
template <class T>
class Buffer {
 public:
  Buffer() = default;

  explicit Buffer(size_t size) : size_(size) {
    const size_t bytes = size * sizeof(T);
    mapped_ = bytes + kHugePage;
    mapping_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<size_t>(mapping_), kHugePage));
#ifdef MADV_HUGEPAGE
    madvise(data_, bytes, MADV_HUGEPAGE);
#endif
#ifdef __SANITIZE_ADDRESS__  // the sanitizer guards only what malloc returns
    ASAN_POISON_MEMORY_REGION(mapping_, mapped_);
    ASAN_UNPOISON_MEMORY_REGION(data_, bytes);
#endif
  }

  Buffer(Buffer&& other) noexcept { *this = std::move(other); }

  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(mapping_, other.mapping_);
    std::swap(mapped_, other.mapped_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }

  ~Buffer() {
    if (!mapping_) return;
#ifdef __SANITIZE_ADDRESS__
    ASAN_UNPOISON_MEMORY_REGION(mapping_, mapped_);
#endif
    munmap(mapping_, mapped_);
  }

  // Growing discards the contents.
  void reserve(size_t size) {
    if (size > size_ || !data_) *this = Buffer(size + size_ / 2);
  }

  T* data() const { return data_; }

 private:
  static constexpr size_t kHugePage = 2 << 20;

  void* mapping_ = nullptr;
  size_t mapped_ = 0;
  T* data_ = nullptr;
  size_t size_ = 0;
};

// Hands out consecutive stretches of a few large buffers, so that small matrices share huge pages.
class Arena {
 public:
  std::byte* take(size_t bytes) {
    if (bytes > left_) {
      left_ = std::max(bytes, kBufferBytes);
      next_ = buffers_.emplace_back(left_).data();
    }
    left_ -= bytes;
    taken.emplace_back(next_, bytes);
    return std::exchange(next_, next_ + bytes);
  }

  std::vector<std::span<std::byte>> taken;

 private:
  static constexpr size_t kBufferBytes = 512 << 20;

  std::vector<Buffer<std::byte>> buffers_;
  std::byte* next_ = nullptr;
  size_t left_ = 0;
};

// Rows of floats, each padded to a whole number of vectors and groups.
class Rows {
 public:
  explicit Rows(int width) : stride_(round_up(width, 64)) {}

  void reserve(size_t rows) { values_.reserve(rows * stride_); }
  float* operator[](size_t row) const { return values_.data() + row * stride_; }
  size_t stride() const { return stride_; }

 private:
  size_t stride_;
  Buffer<float> values_;
};

}  // namespace asyncspec
