// Paged attention. Positions that a query may not see get a weight of exactly 0, so its tile cannot change its result.

static_assert(kPageSize == kStripe && kSlice == kStripe);

constexpr int kTileStripes = kTileVectors / kStripeVectors;  // pages of keys, or slices of values, in one tile

template <class T>
void remember_as(const Attention& attention, int row) {
  const Shape& shape = attention.shape;
  const Place place = attention.places[row];
  const int token = place.position % kPageSize, dims = shape.head_dim;
  const auto bounded = [&](const float* source, int count) {
    const Floats limit = repeat(std::is_same_v<T, Float16> ? 65504 : std::numeric_limits<float>::max());
    return min(limit, max(-limit, load_first(source, count)));
  };
  for (int h = 0; h < shape.kv_heads; ++h) {
    T* keys = attention.cache.head<T>(place.pages[place.position / kPageSize], attention.layer, h);
    T* values = keys + attention.cache.values_offset;
    const float* key = attention.qkv[row] + shape.q_size() + h * dims;
    const float* value = key + shape.kv_size();
    for (int d = 0; d < dims; d += kLanes) {
      T narrow[kLanes];
      store(narrow, bounded(key + d, dims - d));
      for (int lane = 0; lane < std::min(kLanes, dims - d); ++lane) keys[(d + lane) * kPageSize + token] = narrow[lane];
      store(values + (d / kSlice * kPageSize + token) * kSlice + d % kSlice, bounded(value + d, dims - d));
    }
  }
}

// Writes a row's keys and values to its page.
void remember(const Attention& attention, int row) {
  attention.cache.dtype == Dtype::float16 ? remember_as<Float16>(attention, row) : remember_as<float>(attention, row);
}

// A few queries, from their scores to their outputs. Positions here count from the first page that any of them sees.
template <class T, int kQueries>
class QueryTile {
 public:
  QueryTile(const Attention& attention, int kv_head, int first_query, float* scores)
      : cache_(attention.cache), layer_(attention.layer), kv_head_(kv_head), dims_(attention.shape.head_dim) {
    const int group = attention.shape.heads_per_kv(), window = attention.shape.windows[layer_];
    const Place first = attention.places[first_query / group];
    const int first_page = std::max(0, first.position + 1 - window) / kPageSize;
    pages_ = first.pages + first_page;
    for (int q = 0; q < kQueries; ++q) {
      const int row = (first_query + q) / group, head = kv_head * group + (first_query + q) % group;
      queries_[q] = attention.qkv[row] + head * dims_;
      outputs_[q] = attention.output[row] + head * dims_;
      ends_[q] = attention.places[row].position + 1 - first_page * kPageSize;
      begins_[q] = std::max(0, ends_[q] - window);
    }
    page_count_ = divide_up(ends_[kQueries - 1], kPageSize);
    for (int q = 0; q < kQueries; ++q) scores_[q] = scores + size_t(q) * page_count_ * kPageSize;
  }

  // `cold`: the pages are not yet in the CPU's cache.
  void run(bool cold) {
    for (int page = 0; page < page_count_; page += kTileStripes) {
      with_constant<kTileStripes>(std::min(kTileStripes, page_count_ - page), [&]<int kPages>() {
        cold ? score<kPages, true>(page) : score<kPages, false>(page);
      });
    }
    for (int q = 0; q < kQueries; ++q) weigh(q);
    const int slices = divide_up(dims_, kSlice);
    for (int slice = 0; slice < slices; slice += kTileStripes) {
      with_constant<kTileStripes>(std::min(kTileStripes, slices - slice), [&]<int kSlices>() { mix<kSlices>(slice); });
    }
  }

 private:
  const T* keys_of(int page) const { return cache_.head<T>(pages_[page], layer_, kv_head_); }

  template <int kPages, bool kCold>
  void score(int page) {
    constexpr int kVectors = kPages * kStripeVectors;
    const T *keys[kVectors], *upcoming[kPages];
    UNROLL for (int v = 0; v < kVectors; ++v) keys[v] = keys_of(page + v / kStripeVectors) + v % kStripeVectors * kLanes;
    UNROLL for (int p = 0; p < kPages; ++p) upcoming[p] = keys_of(std::min(page + p + kAhead, page_count_ - 1));
    Floats sums[kQueries][kVectors] = {};
    add_outer_products(sums, queries_, keys, kPageSize, 0, dims_, [&](long d) {
      // At twice the pace of the keys, which brings in the values behind them too.
      if constexpr (kCold) UNROLL for (int p = 0; p < kPages; ++p) __builtin_prefetch(upcoming[p] + 2 * d * kPageSize, 0, 2);
    });
    UNROLL for (int q = 0; q < kQueries; ++q) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(scores_[q] + page * kPageSize + v * kLanes, sums[q][v]);
    }
  }

  // The softmax, but for its division.
  void weigh(int q) {
    float* scores = scores_[q];
    const int count = page_count_ * kPageSize;
    std::fill(scores, scores + begins_[q], -kInfinity);
    for (int i = ends_[q] / kLanes * kLanes; i < count; i += kLanes) {
      store(scores + i, lane_numbers() + i < ends_[q] ? load(scores + i) : repeat(-kInfinity));
    }
    const float peak = max_of(count, [&](int i) { return load(scores + i); }), scale = 1 / std::sqrt(float(dims_));
    totals_[q] = sum_of(count, [&](int i) {
      const Floats weights = exp((load(scores + i) - peak) * scale);
      store(scores + i, weights);
      return weights;
    });
  }

  template <int kSlices>
  void mix(int slice) {
    constexpr int kVectors = kSlices * kStripeVectors;
    Floats sums[kQueries][kVectors] = {};
    for (int page = 0; page < page_count_; ++page) {
      const T* first = keys_of(page) + cache_.values_offset + slice * kPageSize * kSlice;
      const T* values[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        values[v] = first + v / kStripeVectors * kPageSize * kSlice + v % kStripeVectors * kLanes;
      }
      const float* weights[kQueries];
      UNROLL for (int q = 0; q < kQueries; ++q) weights[q] = scores_[q] + page * kPageSize;
      const int tokens = std::min(kPageSize, ends_[kQueries - 1] - page * kPageSize);
      add_outer_products(sums, weights, values, kSlice, 0, tokens, [](long) {});
    }
    UNROLL for (int q = 0; q < kQueries; ++q) {
      const float inverse = 1 / totals_[q];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int d = slice * kSlice + v * kLanes;
        store_first(outputs_[q] + d, sums[q][v] * inverse, dims_ - d);
      }
    }
  }

  static constexpr int kAhead = std::max(kTileStripes, 2);  // pages

  const Cache& cache_;
  const int layer_, kv_head_, dims_;
  const int* pages_;
  int page_count_;
  const float* queries_[kQueries];
  float* outputs_[kQueries];
  float* scores_[kQueries];
  int begins_[kQueries], ends_[kQueries];  // of the positions that each query sees
  float totals_[kQueries];
};

// `scores` has room for kTileQueries times the positions in the sequence's pages.
void attend(const Attention& attention, Queries queries, float* scores) {
  const Tiling tiling(queries.count, kTileQueries);
  for (int tile = 0; tile < tiling.tiles; ++tile) {
    const int first = queries.begin + tiling.begin(tile);
    with_constant<kTileQueries>(tiling.size(tile), [&]<int kQueries>() {
      if (attention.cache.dtype == Dtype::float16) {
        QueryTile<Float16, kQueries>(attention, queries.kv_head, first, scores).run(tile == 0);
      } else {
        QueryTile<float, kQueries>(attention, queries.kv_head, first, scores).run(tile == 0);
      }
    });
  }
}
