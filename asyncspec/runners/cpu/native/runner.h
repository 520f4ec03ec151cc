#pragma once

#include <unordered_map>
#include <vector>

#include "model.h"
#include "sampler.h"

namespace asyncspec {

// The two halves of a step; see types/runner.py.
class Runner {
 public:
  Runner(Architecture arch, Dtype cache_dtype, int tokenizer_size, const Kernels& kernels, std::shared_ptr<Pool> pool);

  ~Runner() { abandon(); }

  // Returns at once. If the plan is bad, `pick` throws.
  void forward(Plan plan);

  // Waits for a forward pass that will get no `pick`.
  void abandon();

  // Each mask has at least `mask_words()` words.
  std::vector<std::vector<Pick>> pick(const Masks& masks);

  size_t mask_words() const { return divide_up(vocab_size_, kBlock); }

  Model model;
  std::vector<std::vector<Likeliest>> likeliest;  // of the last picks: for each row of each run that teaches

 private:
  // A row that needs logits.
  struct PendingRow {
    const Run* run;
    size_t row;
    Mask mask;
    int state;  // the index of its final state in the model
    Pick* pick;
    Likeliest* likeliest;  // or null
  };
  struct Cursor;

  void recall(Run& run);
  void run_wave(const std::vector<PendingRow>& wave);
  std::vector<int> blocks_for(const std::vector<PendingRow>& wave) const;

  int vocab_size_;  // tokens that both the model and the tokenizer know
  Plan plan_;
  std::optional<Pool::Errand> pass_;    // while a forward pass awaits its picks
  std::unordered_map<int, Run> seats_;  // each one's last run, in full
  Rows logits_;
  std::vector<Sampler> samplers_;  // one for each thread
};

}  // namespace asyncspec
