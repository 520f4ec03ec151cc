#pragma once

#include <cstddef>

#include "architecture.h"
#include "memory.h"

namespace asyncspec {

constexpr int kPageSize = 16;  // tokens
constexpr int kSlice = 16;     // dimensions of a value that are stored together

// The KV cache, laid out as [page][layer][kv head]{ keys [dimension][token], values [slice][token][dimension] }.
// Both halves are rows of 16 numbers, so attention only scales and adds whole vectors, and never sums across one.
class Cache {
 public:
  explicit Cache(const Architecture& arch)
      : dtype(arch.dtype == Dtype::int8 ? Dtype::float16 : Dtype::float32),
        values_offset(arch.head_dim * kPageSize),
        head_bytes((values_offset + round_up(arch.head_dim, kSlice) * kPageSize) * size_of(dtype)),
        layer_bytes(head_bytes * arch.kv_heads),
        // The size is an odd multiple of 2 KiB. With a rounder size, the same head of every page would compete for the
        // same few sets of the CPU's caches.
        page_bytes(round_up<size_t>(layer_bytes * arch.layers(), 2048) | 2048) {}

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

// Where one token of a step is in its sequence, and so in the cache.
struct TokenLocation {
  int position;
  const int* pages;  // the page table of the token's sequence
};

// One layer's attention, over all the rows of a step.
struct Attention {
  const Architecture& arch;
  const Cache& cache;
  int layer;
  const TokenLocation* locations;
  const Rows& qkv;
  const Rows& output;
};

// A range of queries that read the same keys and values: they belong to one sequence and one kv head.
// Query `q` is in row `q / heads_per_kv`, and is number `q % heads_per_kv` among the heads that share the kv head.
struct Queries {
  int kv_head;
  int begin;
  int count;
};

}  // namespace asyncspec
