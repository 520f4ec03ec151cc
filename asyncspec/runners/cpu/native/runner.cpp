#include "runner.h"

#include <stdexcept>

namespace asyncspec {
namespace {

// Logits are computed in waves, each one pass over the head, so that rows behind a rejected guess cost nothing.
constexpr int kWaveRows = 8;   // shared among the runs: enough for the pass to be bound by arithmetic
constexpr int kWaveRuns = 64;  // bounds the memory for logits

}  // namespace

// One run's progress through its rows.
struct Runner::Cursor {
  const Run* run;
  const std::vector<Mask>* masks;
  std::vector<Pick>* picks;  // one for each row, until the run ends
  int state;                 // of the next row that needs logits
  size_t begun = 0;          // rows
  size_t checked = 0;

  // Begins rows, up to `depth` of those that need logits.
  void advance(int depth, std::vector<Job>& jobs) {
    for (; begun < run->rows.size(); ++begun) {
      if (!run->needs_logits(begun)) {
        (*picks)[begun].token = *run->rows[begun].forced;
      } else if (depth-- > 0) {
        jobs.push_back({run, begun, (*masks)[begun], state++, &(*picks)[begun]});
      } else {
        return;
      }
    }
  }

  // Returns whether the run has ended, at its last row or at a pick that differs from the draft.
  bool settle() {
    while (checked < begun) {
      const int token = (*picks)[checked++].token;
      if (token < 0)
        throw std::invalid_argument("No token is possible: a mask is empty, or the logits are not numbers.");
      if (checked < run->rows.size() && token != run->tokens[run->token_of(checked)]) picks->resize(begun = checked);
    }
    return checked == picks->size();
  }
};

Runner::Runner(Shape shape, int tokenizer_size, const Kernels& kernels, int threads)
    : model(std::move(shape), kernels, Pool::shared(threads)),
      vocab_size_(std::min(tokenizer_size, model.shape.vocab_size)),
      logits_(model.shape.vocab_size),
      samplers_(threads, Sampler(kernels, model.shape.vocab_size, vocab_size_)) {
  if (vocab_size_ < 1) throw std::invalid_argument("The tokenizer has no tokens.");
}

void Runner::forward(Plan plan) {
  plan_.clear();
  model.forward(plan);
  plan_ = std::move(plan);
}

std::vector<std::vector<Pick>> Runner::pick(const Masks& masks) {
  const Plan plan = std::exchange(plan_, {});
  if (plan.empty()) throw std::invalid_argument("Each pick needs a forward pass before it.");
  const auto fits = [](const Run& run, const auto& masks) { return run.rows.size() == masks.size(); };
  if (!std::equal(plan.begin(), plan.end(), masks.begin(), masks.end(), fits)) {
    throw std::invalid_argument("Each row of each run needs a mask or None.");
  }

  std::vector<std::vector<Pick>> picks(plan.size());
  std::vector<Cursor> cursors;
  int states = 0;
  for (size_t i = 0; i < plan.size(); ++i) {
    picks[i].resize(plan[i].rows.size());
    if (!picks[i].empty()) cursors.push_back({&plan[i], &masks[i], &picks[i], states});
    for (size_t row = 0; row < picks[i].size(); ++row) states += plan[i].needs_logits(row);
  }
  while (!cursors.empty()) {
    const int runs = std::min(int(cursors.size()), kWaveRuns);
    std::vector<Job> jobs;
    for (int i = 0; i < runs; ++i) cursors[i].advance(divide_up(kWaveRows, runs), jobs);
    if (!jobs.empty()) run_wave(jobs);
    std::vector<Cursor> unfinished;
    for (Cursor& cursor : cursors) {
      if (!cursor.settle()) unfinished.push_back(cursor);
    }
    cursors = std::move(unfinished);
  }
  return picks;
}

void Runner::run_wave(const std::vector<Job>& jobs) {
  std::vector<int> states;
  for (const Job& job : jobs) states.push_back(job.state);
  logits_.reserve(jobs.size());
  model.project(states, blocks_for(jobs), logits_);
  model.pool->for_each(int(jobs.size()), [&](int i, int thread) {
    *jobs[i].pick = samplers_[thread].pick(*jobs[i].run, jobs[i].row, jobs[i].mask, logits_[i]);
  });
}

// The blocks of the head that some row can use. A guide often rules out nearly all of them.
std::vector<int> Runner::blocks_for(const std::vector<Job>& jobs) const {
  std::vector<int> blocks;
  const int words = int(mask_words());
  for (int block = 0; block < model.weights.head.blocks; ++block) {
    const auto uses = [&](const Job& job) {
      return job.run->sampling.logprobs || (block < words && (!job.mask || job.mask[block]));
    };
    if (std::any_of(jobs.begin(), jobs.end(), uses)) blocks.push_back(block);
  }
  return blocks;
}

}  // namespace asyncspec
