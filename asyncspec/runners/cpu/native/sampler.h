#pragma once

#include <vector>

#include "kernels.h"
#include "plan.h"

namespace asyncspec {

// The one sampler of types/plan.py, with the working memory of one thread.
class Sampler {
 public:
  // Tokens from `vocab_size` to `logit_count` are padding. They count in the softmax of logprobs, but are never picked
  // or reported.
  Sampler(const Kernels& kernels, int logit_count, int vocab_size)
      : kernels_(kernels), logit_count_(logit_count), vocab_size_(vocab_size) {}

  // Overwrites `logits`, which spans whole blocks.
  Pick pick(const Run& run, size_t row, Mask mask, float* logits);

  // Among the tokens that the mask allows, since the others may have no logits.
  Likeliest likeliest(Mask mask, const float* logits);

 private:
  int choose(const Run& run, size_t row, Mask mask, float* logits);
  void penalize(const Run& run, size_t row, float* logits);

  const Kernels& kernels_;
  int logit_count_;
  int vocab_size_;
  std::vector<float> processed_;
  std::vector<int> counts_;  // how often each token occurs in the output; all 0 between calls
};

}  // namespace asyncspec
