// Paged attention. A position that a query may not see gets a weight of exactly 0, so a query's result does not depend
// on the other queries in its tile.

static_assert(kPageSize == kStripe && kSlice == kStripe);

constexpr int kTileStripes = kTileVectors / kStripeVectors;  // pages of keys, or slices of values, in one tile

template <class T>
void write_kv_as(const Attention& attention, int row) {
  const SelfAttention& layer = attention.layer;
  const TokenLocation location = attention.locations[row];
  const int token = location.position % kPageSize, dims = layer.head_dim;
  const auto bounded = [&](const float* source, int count) {
    const Floats limit = repeat(std::is_same_v<T, Float16> ? 65504 : std::numeric_limits<float>::max());
    return min(limit, max(-limit, load_first(source, count)));
  };
  for (int h = 0; h < layer.kv_heads; ++h) {
    T* keys = attention.cache.head<T>(*location.page(location.position / kPageSize), h);
    T* values = keys + attention.cache.values_offset;
    const float* key = attention.qkv[row] + layer.q_size() + h * dims;
    const float* value = key + layer.kv_size();
    for (int d = 0; d < dims; d += kLanes) {
      T narrow[kLanes];
      store(narrow, bounded(key + d, dims - d));
      for (int lane = 0; lane < std::min(kLanes, dims - d); ++lane) keys[(d + lane) * kPageSize + token] = narrow[lane];
      store(values + (d / kSlice * kPageSize + token) * kSlice + d % kSlice, bounded(value + d, dims - d));
    }
  }
}

// Writes a row's keys and values to its page.
void write_kv(const Attention& attention, int row) {
  attention.cache.dtype == Dtype::float16 ? write_kv_as<Float16>(attention, row) : write_kv_as<float>(attention, row);
}

// The pages that a range of queries attends to, for their kv head.
struct PageSpan {
  PageSpan(const Attention& attention, Queries queries) : attention(&attention), kv_head(queries.kv_head) {
    const int group = attention.layer.heads_per_kv();
    const TokenLocation first = attention.locations[queries.begin / group];
    const TokenLocation last = attention.locations[(queries.begin + queries.count - 1) / group];
    skipped = std::max(0, first.position + 1 - attention.layer.window) / kPageSize;
    count = last.position / kPageSize + 1 - skipped;
    pages = first.page(skipped);
  }

  template <class T>
  const T* head(int page) const {
    return attention->cache.head<T>(pages[page], kv_head);
  }
  size_t bytes() const { return count * attention->cache.head_bytes; }

  const Attention* attention;
  int kv_head;
  int skipped;  // pages before the window
  int count;
  const int* pages;
};

// Prefetches a span's pages a little at a time while attention computes. Pages are scattered in memory, so the hardware
// prefetcher cannot predict the next one.
class PagePrefetcher {
 public:
  static constexpr int kLines = kTileStripes;  // cache lines that one call of `step` prefetches

  PagePrefetcher(const PageSpan& span, size_t steps)
      : span_(&span), stride_(std::min<size_t>(divide_up(span.bytes(), steps), kLines * kCacheLine)) {}

  INLINE void step() {
    if (address_ >= end_) [[unlikely]]
      turn_page();
    UNROLL for (int line = 0; line < kLines; ++line)
      prefetch(address_ + line * kCacheLine);
    address_ += stride_;
  }

 private:
  INLINE void turn_page() {
    if (page_ == span_->count) stride_ = 0;  // every page is prefetched, so stay on the last one
    address_ = reinterpret_cast<uintptr_t>(span_->head<std::byte>(std::min(page_++, span_->count - 1)));
    end_ = address_ + span_->attention->cache.head_bytes;
  }

  const PageSpan* span_;
  size_t stride_;
  uintptr_t address_ = 0, end_ = 0;
  int page_ = 0;
};

// Turns the scores from `begin` to `end` into the numerators of a softmax, and the others into 0. Returns the
// denominator, to which `sink`, unless it is null, adds one more scaled score.
float exponentiate(float* scores, int count, int begin, int end, float scale, const float* sink) {
  std::fill(scores, scores + begin, -kInfinity);
  for (int i = end / kLanes * kLanes; i < count; i += kLanes) {
    store(scores + i, lane_numbers() + i < end ? load(scores + i) : repeat(-kInfinity));
  }
  const float peak = max_of(count, [&](int i) { return load(scores + i); });
  const float total = sum_of(count, [&](int i) {
    const Floats weights = exp((load(scores + i) - peak) * scale);
    store(scores + i, weights);
    return weights;
  });
  return sink ? total + exp(repeat(std::min(*sink - peak * scale, 80.f)))[0] : total;
}

// Computes attention for kQueries queries at once. Positions here count from the start of their span.
template <class T, int kQueries>
class QueryTile {
 public:
  QueryTile(const Attention& attention, Queries queries, float* scores)
      : span_(attention, queries), dims_(attention.layer.head_dim) {
    const int group = attention.layer.heads_per_kv();
    for (int q = 0; q < kQueries; ++q) {
      const int row = (queries.begin + q) / group, head = queries.kv_head * group + (queries.begin + q) % group;
      queries_[q] = attention.qkv[row] + head * dims_;
      sinks_[q] = attention.layer.sinks.empty() ? nullptr : &attention.layer.sinks[head];
      outputs_[q] = attention.output[row] + head * dims_;
      scores_[q] = scores + size_t(q) * span_.count * kPageSize;
      ends_[q] = attention.locations[row].position + 1 - span_.skipped * kPageSize;
      begins_[q] = std::max(0, ends_[q] - attention.layer.window);
    }
  }

  // `with_keys` advances while the keys are read, and `with_values` while the values are.
  void run(PagePrefetcher& with_keys, PagePrefetcher& with_values) {
    int page = 0;
    for (; page + kTileStripes <= span_.count; page += kTileStripes) score<kTileStripes>(page, with_keys);
    for (; page < span_.count; ++page) score<1>(page, with_keys);
    const float scale = span_.attention->layer.scale;
    for (int q = 0; q < kQueries; ++q) {
      totals_[q] = exponentiate(scores_[q], span_.count * kPageSize, begins_[q], ends_[q], scale, sinks_[q]);
    }
    int slice = 0;
    const int slices = divide_up(dims_, kSlice);
    for (; slice + kTileStripes <= slices; slice += kTileStripes) sum_values<kTileStripes>(slice, with_values);
    for (; slice < slices; ++slice) sum_values<1>(slice, with_values);
  }

 private:
  template <int kPages>
  void score(int page, PagePrefetcher& fetcher) {
    constexpr int kVectors = kPages * kStripeVectors;
    const T* keys[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v)
      keys[v] = span_.head<T>(page + v / kStripeVectors) + v % kStripeVectors * kLanes;
    Floats sums[kQueries][kVectors] = {};
    add_outer_products(sums, queries_, keys, kPageSize, dims_, fetcher);
    UNROLL for (int q = 0; q < kQueries; ++q) {
      float* scores = scores_[q] + page * kPageSize;
      UNROLL for (int v = 0; v < kVectors; ++v)
        store(scores + v * kLanes, sums[q][v]);
    }
  }

  template <int kSlices>
  NOINLINE void sum_values(int slice, PagePrefetcher& fetcher) {
    constexpr int kVectors = kSlices * kStripeVectors;
    Floats sums[kQueries][kVectors] = {};
    for (int page = 0; page < span_.count; ++page) {
      const T* first = span_.head<T>(page) + span_.attention->cache.values_offset + slice * kPageSize * kSlice;
      const T* values[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        values[v] = first + v / kStripeVectors * kPageSize * kSlice + v % kStripeVectors * kLanes;
      }
      const float* weights[kQueries];
      UNROLL for (int q = 0; q < kQueries; ++q)
        weights[q] = scores_[q] + page * kPageSize;
      // Slots past the last query's position may hold stale values, so they are not read.
      const int tokens = std::min(kPageSize, ends_[kQueries - 1] - page * kPageSize);
      add_outer_products(sums, weights, values, kSlice, tokens, fetcher);
    }
    UNROLL for (int q = 0; q < kQueries; ++q) {
      const float inverse = 1 / totals_[q];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int d = slice * kSlice + v * kLanes;
        store_first(outputs_[q] + d, sums[q][v] * inverse, dims_ - d);
      }
    }
  }

  const PageSpan span_;
  const int dims_;
  const float* queries_[kQueries];
  const float* sinks_[kQueries];
  float* outputs_[kQueries];
  float* scores_[kQueries];
  int begins_[kQueries], ends_[kQueries];  // of the positions that each query sees
  float totals_[kQueries];
};

template <class T>
void attend_as(const Attention& attention, Queries queries, bool fetched, Queries upcoming, float* scores) {
  const Tiling tiling(queries.count, kTileQueries);
  const PageSpan own(attention, queries), next(attention, upcoming);
  // About how often a prefetcher advances during one tile's pass over the keys, and again over the values.
  const size_t steps = divide_up(own.count * attention.layer.head_dim, kTileStripes);
  PagePrefetcher own_fetcher(own, 1), next_fetcher(next, steps * (2 * tiling.tiles - !fetched));
  // If the previous task did not prefetch these pages, request the first of them before any is read.
  for (int step = 0; !fetched && step < attention.layer.head_dim; ++step) own_fetcher.step();
  for (int tile = 0; tile < tiling.tiles; ++tile) {
    const Queries some{queries.kv_head, queries.begin + tiling.begin(tile), tiling.size(tile)};
    with_constant<kTileQueries>(some.count, [&]<int kQueries>() {
      QueryTile<T, kQueries>(attention, some, scores).run(fetched || tile ? next_fetcher : own_fetcher, next_fetcher);
    });
  }
}

// `upcoming` is this thread's likely next task, whose pages are prefetched during this one. `fetched` says whether the
// previous task did the same for `queries`.
// `scores` has room for kTileQueries times the positions in the sequence's pages.
void attend(const Attention& attention, Queries queries, bool fetched, Queries upcoming, float* scores) {
  const auto typed = attention.cache.dtype == Dtype::float16 ? attend_as<Float16> : attend_as<float>;
  typed(attention, queries, fetched, upcoming, scores);
}
