// The gated delta rule, a token at a time. The log has rows as the projection gave them, and they take the same path as
// a run's own, so they leave the same bits in the state.

// A head's matrix is [strip][key dimension][value dimension of the strip]. Strips do not affect each other, so each
// takes in many rows while it is in the first-level cache.
constexpr int kStrip = kTileVectors * kLanes;
static_assert(kGroup % kStrip == 0);

using Strip = Floats[kTileVectors];

// Added to a state with each token. It is far too small to matter, but keeps a number that only decays from becoming
// subnormal, which is slow. The CPUs' own modes for that do not all round alike.
constexpr float kStateFloor = 0x1p-60f;

INLINE Floats silu(Floats x) { return x / one_plus_exp(-x); }

void gate_by_sigmoid(float* values, const float* gates, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    store_first(values + i, load_first(values + i, left) / one_plus_exp(-load_first(gates + i, left)), left);
  }
}

INLINE void set_length(float* values, int count, float length) {
  const float scale = length / std::sqrt(sum_of_squares(values, count) + 1e-6f);
  for (int i = 0; i < count; i += kLanes) store_first(values + i, load_first(values + i, count - i) * scale, count - i);
}

// Prefetches the next strip while this one takes in its rows.
struct StripPrefetcher {
  INLINE void step() {
    UNROLL for (int line = 0; line < kTileStripes; ++line)
      prefetch(address + line * kCacheLine);
    address += stride;
  }

  uintptr_t address;
  size_t stride;
};

class HeadRun {
 public:
  HeadRun(const Recurrence& task, float* scratch)
      : task_(task),
        net_(task.net),
        use_(*task.run.state),
        size_(net_.row_size()),
        live_(task.states.live(use_.live)),
        spare_(scratch),
        history_(spare_ + net_.state_size()),
        raw_(history_ + net_.history_size()),
        mixed_(raw_ + Recurrence::kRows * size_) {}

  void run() {
    const float* state = use_.source ? task_.states.saved(*use_.source) : live_;
    if (use_.since == 0) state = spare_, std::fill_n(spare_, net_.state_size(), 0.f);
    if (use_.source && use_.until == use_.since) std::copy_n(state, net_.state_size(), live_);
    std::copy_n(state, net_.history_size(), history_);

    const int start = task_.run.start, end = task_.run.end();
    auto save = use_.saves.begin();
    for (int first = use_.since, count; first < end; first += count) {
      count = std::min(Recurrence::kRows, (save == use_.saves.end() ? end : save->first) - first);
      for (int r = 0; r < count; ++r) {
        float* const row = raw_ + r * size_;
        if (first + r < start) {
          std::copy_n(task_.states.logged(use_.live, first + r), size_, row);
        } else {
          gather(first + r, row);
        }
        mix(history_ + r * size_, mixed_ + r * size_);
      }
      for (int column = 0; column < net_.value_dim; column += kStrip) take_in(state, first, count, column);
      for (int r = std::max(0, start - first); r < count; ++r) finish(first + r, mixed_ + r * size_);

      const int settled = std::min(count, use_.until - first);
      if (settled > 0) std::copy_n(history_ + settled * size_, net_.history_size(), live_);
      std::memmove(history_, history_ + count * size_, net_.history_size() * sizeof(float));
      state = state_at(first + count);
      if (save != use_.saves.end() && save->first == first + count) {
        std::copy_n(live_, net_.state_size(), task_.states.saved(save++->second));
      }
    }
    // Only now, since these may take the places of rows that were read above.
    for (int position = std::max(start, use_.until); position < end; ++position) {
      gather(position, task_.states.logged(use_.live, position));
    }
  }

 private:
  float* state_at(int position) const { return position <= use_.until ? live_ : spare_; }
  int row_of(int position) const { return task_.first_row + position - task_.run.start; }

  // Copies the head's part of a token's projection.
  void gather(int position, float* row) const {
    const float* inputs = task_.inputs[row_of(position)];
    for (const auto [first, count] : net_.channels_of(task_.head)) row = std::copy_n(inputs + first, count, row);
    row[0] = inputs[net_.first_strength() + task_.head];
    row[1] = inputs[net_.first_strength() + net_.value_heads + task_.head];
  }

  // Makes the query, key, value, strength and decay of the last of the `taps` rows from `window` on.
  void mix(const float* window, float* row) const {
    const int size = size_, taps = net_.taps, channels = net_.head_channels();
    const float* weights = net_.convolution.data() + size_t(task_.head) * taps * size;
    for (int i = 0; i < channels; i += kLanes) {
      Floats sum = {};
      for (int tap = 0; tap < taps; ++tap)
        sum = fma(load(weights + tap * size + i), load(window + tap * size + i), sum);
      store(row + i, sum);
    }
    for (int i = 0; i < channels; i += kLanes) store(row + i, silu(load(row + i)));
    set_length(row, net_.key_dim, 1 / std::sqrt(float(net_.key_dim)));
    set_length(row + net_.key_dim, net_.key_dim, 1);
    const float* own = window + (taps - 1) * size + channels;
    const float step = own[1] + net_.step_bias[task_.head];
    const float softplus = step > 20 ? step : std::log1p(exp(repeat(step))[0]);
    row[channels] = 1 / one_plus_exp(repeat(-own[0]))[0];
    row[channels + 1] = exp(repeat(std::min(net_.rates[task_.head] * softplus, 80.f)))[0];
  }

  // Takes the mixed rows into one strip, and puts their results in place of their values. One pass over the strip
  // updates it, applies the row's query, and applies the next row's key.
  NOINLINE void take_in(const float* state, int first, int count, int column) const {
    const long dims = net_.key_dim, offset = net_.history_size() + column * dims;
    const int left = net_.value_dim - column, channels = net_.head_channels();
    const float* from = state + offset;
    StripPrefetcher fetcher{reinterpret_cast<uintptr_t>(from + kStrip * dims),
                            divide_up<size_t>(kStrip * sizeof(float), count + 1)};
    Strip recalled = {};
    for (long i = 0; i < dims; ++i) {
      fetcher.step();
      UNROLL for (int v = 0; v < kTileVectors; ++v)
        recalled[v] = fma(repeat(mixed_[dims + i]), load(from + i * kStrip + v * kLanes), recalled[v]);
    }
    for (int r = 0; r < count; ++r) {
      float *const query = mixed_ + r * size_, *const value = query + 2 * dims + column;
      const float *const key = query + dims, *const next_key = r + 1 < count ? key + size_ : key;
      const Floats decay = repeat(query[channels + 1]);
      Strip change, results = {};
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        change[v] = fma(-decay, recalled[v], load_first(value + v * kLanes, left - v * kLanes)) * query[channels];
        recalled[v] = Floats{};
      }
      float* const to = state_at(first + r + 1) + offset;
      for (long i = 0; i < dims; ++i) {
        fetcher.step();
        const Floats k = repeat(key[i]), q = repeat(query[i]), next = repeat(next_key[i]);
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          const Floats updated =
              fma(load(from + i * kStrip + v * kLanes), decay, fma(k, change[v], repeat(kStateFloor)));
          store(to + i * kStrip + v * kLanes, updated);
          results[v] = fma(q, updated, results[v]);
          recalled[v] = fma(next, updated, recalled[v]);
        }
      }
      UNROLL for (int v = 0; v < kTileVectors; ++v)
        store_first(value + v * kLanes, results[v], left - v * kLanes);
      from = to;
    }
  }

  void finish(int position, float* row) const {
    const int dims = net_.value_dim, first = task_.head * dims;
    float *const results = row + 2 * net_.key_dim, *const output = task_.output[row_of(position)] + first;
    const float* gates = task_.inputs[row_of(position)] + net_.channels() + first;
    rms_norm(results, net_.output_norm.data(), dims, task_.norm_epsilon, results);
    for (int i = 0; i < dims; i += kLanes) {
      store_first(output + i, load_first(results + i, dims - i) * silu(load_first(gates + i, dims - i)), dims - i);
    }
  }

  const Recurrence& task_;
  const DeltaNet& net_;
  const StateUse& use_;
  const long size_;       // of a row
  float* const live_;     // the state up to `until`
  float* const spare_;    // and beyond
  float* const history_;  // the rows just before those of `raw_`
  float* const raw_;
  float* const mixed_;
};

// `scratch` has room for Recurrence::scratch_size.
void recur(const Recurrence& task, float* scratch) { HeadRun(task, scratch).run(); }
