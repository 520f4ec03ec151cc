// Passes over one row of logits. Each reads whole blocks, so `apply_mask` must first have padded the row.

// Sets to -infinity the logits outside the mask, and those from `count` to the end of its block.
void apply_mask(float* logits, int count, Mask mask) {
  const int padded = round_up(count, kBlock);
  if (mask) {
    const Words bits = (Words{} + 1) << Words(lane_numbers());
    for (int i = 0; i < padded; i += kLanes) {
      const uint32_t word = mask[i / kBlock] >> i % kBlock;
      store(logits + i, (bits & word) != 0 ? load(logits + i) : repeat(-kInfinity));
    }
  }
  std::fill(logits + count, logits + padded, -kInfinity);
}

float peak_of(const float* logits, int count) {
  return max_of(round_up(count, kLanes), [&](int i) { return load(logits + i); });
}

// The sum of exp(logit - peak) over the logits that are at least `floor`.
float mass_from(const float* logits, int count, float peak, float floor) {
  return sum_of(count, [&](int i) {
    const Floats values = load(logits + i);
    return values >= floor ? exp(values - peak) : Floats{};
  });
}

float log_sum_exp(const float* logits, int count) {
  const float peak = peak_of(logits, count);
  return peak + std::log(mass_from(logits, count, peak, -kInfinity));
}

bool ranks_before(const std::pair<int, float>& a, const std::pair<int, float>& b) {
  return a.second > b.second || (a.second == b.second && a.first < b.first);
}

// The `wanted` largest finite logits with their tokens, largest first; the lower token wins a tie.
void top_logits(const float* logits, int count, int wanted, std::vector<std::pair<int, float>>& found) {
  found.clear();
  float floor = wanted ? -kInfinity : kInfinity;
  const auto keep_wanted = [&] {
    std::nth_element(found.begin(), found.begin() + wanted - 1, found.end(), ranks_before);
    found.resize(wanted);
    floor = found.back().second;
  };
  for (int i = 0; i < count; i += kLanes) {
    if (!any(load(logits + i) > floor)) continue;
    for (int token = i; token < std::min(i + kLanes, count); ++token) {
      if (logits[token] > floor) found.emplace_back(token, logits[token]);
    }
    if (std::ssize(found) / 2 >= wanted) keep_wanted();
  }
  if (std::ssize(found) > wanted) keep_wanted();
  std::sort(found.begin(), found.end(), ranks_before);
}

// `value` must be among the logits.
int first_token_at(const float* logits, float value) {
  int token = 0;
  while (!any(load(logits + token) == value)) token += kLanes;
  while (logits[token] != value) ++token;
  return token;
}

INLINE Words mix(Words x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

// The `v` of decoding/noise.py, for a vector of tokens.
INLINE Floats uniform_noise(int first_token, uint64_t key) {
  const Words hash = mix(mix(Words(lane_numbers() + first_token) ^ uint32_t(key)) + uint32_t(key >> 32));
  return min((__builtin_convertvector(hash, Floats) + 0.5f) * 0x1p-32f, repeat(1 - 0x1p-24f));
}

// The token with the largest logit plus Gumbel noise, among those whose logit is at least `floor`.
int gumbel_argmax(const float* logits, int count, float peak, float floor, uint64_t key) {
  constexpr float kMostNoise = 23, kLeastNoise = -3;
  const float slack = 0.01f + std::abs(peak) * 1e-6f;  // covers rounding in the bounds below
  int winner = -1;
  float best = -kInfinity, bar = peak + kLeastNoise - slack;
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load(logits + i);
    if (!any(values >= std::max(floor, bar - kMostNoise))) continue;
    // The noise is less than -log(v). That bound rules out most tokens without computing the noise's two logarithms.
    const Floats uniform = uniform_noise(i, key);
    const Ints contends = (values >= floor) & (uniform <= exp(min(values - bar, Floats{})));
    if (!any(contends)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!contends[lane]) continue;
      const float score = values[lane] - std::log(-std::log1p(-uniform[lane]));
      if (score > best) best = score, winner = i + lane, bar = std::max(bar, best - slack);
    }
  }
  return winner;
}

// Steps 5 to 7 of the sampler in types/plan.py. Returns -1 if no token is possible.
int sample(float* logits, int count, const Sampling& sampling, uint64_t key) {
  const float unscaled_peak = peak_of(logits, count), temperature = sampling.temperature;
  if (unscaled_peak == -kInfinity) return -1;
  const float peak = unscaled_peak / temperature;
  if (!(temperature > 0) || !std::isfinite(peak)) return first_token_at(logits, unscaled_peak);
  if (temperature != 1) {
    for (int i = 0; i < count; i += kLanes) store(logits + i, load(logits + i) / temperature);
  }

  float floor = std::numeric_limits<float>::lowest();
  if (sampling.top_k > 0 && sampling.top_k < count) {
    std::vector<std::pair<int, float>> top;
    top_logits(logits, count, int(sampling.top_k), top);
    floor = top.back().second;
  }
  const float nucleus = sampling.top_p < 1 ? sampling.top_p * mass_from(logits, count, peak, floor) : kInfinity;
  if (sampling.min_p > 0) floor = std::max(floor, peak + std::log(std::min(sampling.min_p, 1.f)));

  // Top-p without sorting. If the winner among all candidates is inside the nucleus, it is also the winner of the
  // nucleus. If it is outside, so is every token with a logit no larger, so raise the floor and pick again.
  while (true) {
    const int winner = gumbel_argmax(logits, count, peak, floor, key);
    if (nucleus == kInfinity || logits[winner] == peak) return winner;
    floor = std::nextafter(logits[winner], kInfinity);
    if (mass_from(logits, count, peak, floor) < nucleus) return winner;
  }
}
