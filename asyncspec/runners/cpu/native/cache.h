#pragma once

#include <cstddef>

#include "memory.h"
#include "shape.h"

namespace asyncspec {

constexpr int kPageSize = 16;  // tokens
constexpr int kSlice = 16;     // dimensions of a value that are stored together

// Keys and values, as [page][layer][kv head]{ keys [dimension][token], values [slice][token][dimension] }.
// Both halves are rows of 16 numbers, which attention scales and adds without ever summing across a vector.
class Cache {
 public:
  explicit Cache(const Shape& shape)
      : dtype(shape.dtype == Dtype::int8 ? Dtype::float16 : Dtype::float32),
        values_offset(shape.head_dim * kPageSize),
        head_bytes((values_offset + round_up(shape.head_dim, kSlice) * kPageSize) * size_of(dtype)),
        layer_bytes(head_bytes * shape.kv_heads),
        // An odd multiple of 2 KiB, or one head of every page would fall into the same few sets of the CPU's caches.
        page_bytes(round_up<size_t>(layer_bytes * shape.layers(), 2048) | 2048) {}

  void allocate(int pages) {
    memory_ = Buffer<std::byte>(pages * page_bytes);
    pages_ = pages;
  }

  int pages() const { return pages_; }

  template <class T>
  T* head(int page, int layer, int kv_head) const {
    return reinterpret_cast<T*>(memory_.data() + page * page_bytes + layer * layer_bytes + kv_head * head_bytes);
  }

  const Dtype dtype;
  const int values_offset;  // in elements, from the start of a head
  const size_t head_bytes;
  const size_t layer_bytes;
  const size_t page_bytes;

 private:
  Buffer<std::byte> memory_;
  int pages_ = 0;
};

// Where one token of a step stands.
struct Place {
  int position;
  const int* pages;  // its sequence's
};

// One layer's attention, over all the rows of a step.
struct Attention {
  const Shape& shape;
  const Cache& cache;
  int layer;
  const Place* places;
  const Rows& qkv;
  const Rows& output;
};

// Queries that share keys and values: some of one sequence's, for one kv head.
// Query `q` is head `q % heads_per_kv` of that kv head's, in row `q / heads_per_kv`.
struct Queries {
  int kv_head;
  int begin;
  int count;
};

}  // namespace asyncspec
