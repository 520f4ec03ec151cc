#include "sampler.h"

#include <span>

namespace asyncspec {

Pick Sampler::pick(const Run& run, size_t row, Mask mask, float* logits) {
  Pick pick;
  if (!run.sampling.logprobs) {
    pick.token = choose(run, row, mask, logits);
    return pick;
  }
  kernels_.apply_mask(logits, logit_count_, nullptr);
  processed_.assign(logits, logits + round_up(vocab_size_, kBlock));
  pick.token = choose(run, row, mask, processed_.data());
  if (pick.token < 0) return pick;

  const float normalizer = kernels_.log_sum_exp(logits, logit_count_);
  pick.logprob = logits[pick.token] - normalizer;
  if (run.sampling.logprob_tokens.empty()) {
    kernels_.top_logits(logits, vocab_size_, std::clamp(*run.sampling.logprobs, 0, vocab_size_), pick.top);
  }
  for (const int token : run.sampling.logprob_tokens) {
    if (0 <= token && token < vocab_size_) pick.top.emplace_back(token, logits[token]);
  }
  for (auto& [token, value] : pick.top) value -= normalizer;
  return pick;
}

Likeliest Sampler::likeliest(Mask mask, const float* logits) {
  processed_.assign(logits, logits + round_up(vocab_size_, kBlock));
  kernels_.apply_mask(processed_.data(), vocab_size_, mask);
  Likeliest found;
  kernels_.top_logits(processed_.data(), vocab_size_, kLikeliest, found);
  const float normalizer = found.empty() ? 0 : kernels_.log_sum_exp(processed_.data(), vocab_size_);
  for (auto& [token, value] : found) value = std::exp(value - normalizer);
  return found;
}

int Sampler::choose(const Run& run, size_t row, Mask mask, float* logits) {
  if (run.rows[row].forced) return *run.rows[row].forced;
  const Sampling& sampling = run.sampling;
  for (const auto& [token, bias] : sampling.logit_bias) {
    if (0 <= token && token < vocab_size_) logits[token] += bias;
  }
  if (sampling.presence_penalty || sampling.frequency_penalty || sampling.repetition_penalty != 1) {
    penalize(run, row, logits);
  }
  kernels_.apply_mask(logits, vocab_size_, mask);
  return kernels_.sample(logits, vocab_size_, sampling, run.rows[row].key);
}

void Sampler::penalize(const Run& run, size_t row, float* logits) {
  constexpr int kDone = -1;
  const Sampling& sampling = run.sampling;
  const std::span<const int> prompt = run.prompt, output = run.output;
  const std::span<const int> draft = std::span(run.tokens).subspan(run.token_of(0) + 1, row);
  const auto for_each_token = [&](std::initializer_list<std::span<const int>> lists, auto body) {
    for (const auto list : lists) {
      for (const int token : list) {
        if (0 <= token && token < vocab_size_) body(token);
      }
    }
  };

  counts_.resize(vocab_size_);
  for_each_token({output, draft}, [&](int token) { ++counts_[token]; });
  for_each_token({prompt, output, draft}, [&](int token) {
    const int count = std::exchange(counts_[token], kDone);
    if (count == kDone) return;
    float logit = logits[token];
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    if (count) logit -= sampling.frequency_penalty * count + sampling.presence_penalty;
    logits[token] = std::max(std::numeric_limits<float>::lowest(), logit);  // a penalty never rules a token out
  });
  for_each_token({prompt, output, draft}, [&](int token) { counts_[token] = 0; });
}

}  // namespace asyncspec
