#pragma once

#include <cstddef>
#include <vector>

#include "architecture.h"
#include "memory.h"

namespace asyncspec {

constexpr int kPageSize = 16;  // tokens
constexpr int kSlice = 16;     // dimensions of a value that are stored together

// One layer's part of the cache, laid out as [page][kv head]{ keys [dimension][token], values [slice][token][dimension]
// }. Both halves are rows of 16 numbers, so attention only scales and adds whole vectors, and never sums across one.
struct LayerCache {
  template <class T>
  T* head(int page, int kv_head) const {
    return reinterpret_cast<T*>(data + page * page_bytes + kv_head * head_bytes);
  }

  Dtype dtype;
  int values_offset;  // in elements, from the start of a head
  size_t head_bytes;
  size_t page_bytes = 0;
  std::byte* data = nullptr;
};

// Pages that each hold 16 tokens of several attention layers: of those with a window, or of the others.
class Cache {
 public:
  Cache(const std::vector<Layer>& layers, bool sliding, Dtype dtype) {
    for (const Layer& layer : layers) {
      if (!layer.mixer.attention) {
        layers_.emplace_back(), offsets_.emplace_back();
        continue;
      }
      const SelfAttention& attention = *layer.mixer.attention;
      const int dims = attention.head_dim;
      layers_.push_back({dtype, dims * kPageSize, (dims + round_up(dims, kSlice)) * kPageSize * size_of(dtype)});
      offsets_.push_back(attention.shares ? offsets_.at(*attention.shares) : page_bytes_);
      if (attention.slides() == sliding && !attention.shares) {
        page_bytes_ += layers_.back().head_bytes * attention.kv_heads;
      }
    }
    // The size is an odd multiple of 2 KiB. With a rounder size, the same head of every page would compete for the same
    // few sets of the CPU's caches.
    if (page_bytes_) page_bytes_ = round_up<size_t>(page_bytes_, 2048) | 2048;
  }

  void allocate(int pages) {
    memory_ = Buffer<std::byte>(pages * page_bytes_);
    pages_ = pages;
  }

  int pages() const { return pages_; }
  size_t page_bytes() const { return page_bytes_; }

  LayerCache layer(int index) const {
    LayerCache layer = layers_[index];
    layer.page_bytes = page_bytes_;
    layer.data = memory_.data() + offsets_[index];
    return layer;
  }

 private:
  std::vector<LayerCache> layers_;
  std::vector<size_t> offsets_;  // of each layer in a page
  size_t page_bytes_ = 0;
  Buffer<std::byte> memory_;
  int pages_ = 0;
};

// Where one token of a step is in its sequence, and so in a cache.
struct TokenLocation {
  const int* page(int index) const { return pages + (index - dropped); }

  int position;
  const int* pages;  // the page table of the token's sequence
  int dropped = 0;   // pages that are missing from the start of the table, because the window has passed them
};

// One layer's attention, over all the rows of a step.
struct Attention {
  const SelfAttention& layer;
  LayerCache cache;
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
