// The step as the engine describes it; see types/plan.py.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

namespace asyncspec {

// Refuses a bad plan.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

struct Sampling {
  float temperature = 0;
  int64_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  std::map<int64_t, float> logit_bias;
  std::optional<int> logprobs;
  std::vector<int> logprob_tokens;
};

struct Row {
  uint64_t key;
  std::optional<int> forced;
};

struct StateUse {
  int live = 0, since = 0, until = 0;
  std::optional<int> source;
  std::vector<std::pair<int, int>> saves;
};

struct Run {
  std::vector<int> tokens;
  int start = 0;
  std::vector<int> pages;
  std::vector<Row> rows;
  Sampling sampling;
  std::vector<int> prompt;
  std::vector<int> output;
  std::vector<int> window_pages;
  std::optional<int> seat;
  size_t kept_pages = 0;
  size_t kept_output = 0;
  bool teaches = false;
  std::optional<StateUse> state;

  int64_t end() const { return start + std::ssize(tokens); }
  size_t token_of(size_t row) const { return tokens.size() - rows.size() + row; }
  bool needs_logits(size_t row) const { return !rows[row].forced || sampling.logprobs; }
};

using Plan = std::vector<Run>;

using Mask = const uint32_t*;  // null allows every token
using Masks = std::vector<std::vector<Mask>>;

constexpr int kLikeliest = 4;
using Likeliest = std::vector<std::pair<int, float>>;

struct Pick {
  int token = -1;  // stays so if no token is possible
  float logprob = 0;
  std::vector<std::pair<int, float>> top;

  bool operator==(const Pick&) const = default;
};

}  // namespace asyncspec
