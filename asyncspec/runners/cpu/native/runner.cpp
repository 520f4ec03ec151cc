#include "runner.h"

#include <stdexcept>

namespace asyncspec {
namespace {

// Logits are computed in waves. A wave is one pass over the head's weights for a few rows, and the rows that follow a
// rejected guess never enter one.
constexpr int kWaveRows = 8;   // rows in a wave, split among its runs: enough to make the pass compute-bound
constexpr int kWaveRuns = 64;  // the most runs in a wave, which bounds the memory for logits

}  // namespace

// One run's progress through its rows.
struct Runner::Cursor {
  const Run* run;
  const std::vector<Mask>* masks;
  std::vector<Pick>* picks;  // one for each row, until the run ends
  std::vector<Likeliest>* likeliest;
  int state;           // the final state of the next row that needs logits
  size_t begun = 0;    // rows that have a pick or are in the wave
  size_t checked = 0;  // rows whose pick has been compared with the draft

  // Adds the run's next `depth` rows that need logits to the wave. Forced rows on the way get their pick at once.
  void advance(int depth, std::vector<PendingRow>& wave) {
    for (; begun < run->rows.size(); ++begun) {
      if (!run->needs_logits(begun)) {
        (*picks)[begun].token = *run->rows[begun].forced;
      } else if (depth-- > 0) {
        Likeliest* taught = run->teaches ? &(*likeliest)[begun] : nullptr;
        wave.push_back({run, begun, (*masks)[begun], state++, &(*picks)[begun], taught});
      } else {
        return;
      }
    }
  }

  // Compares the new picks with the draft. Returns whether the run has ended, at its last row or at a pick that
  // differs.
  bool verify() {
    while (checked < begun) {
      const int token = (*picks)[checked++].token;
      if (token < 0)
        throw std::invalid_argument("No token is possible: a mask is empty, or the logits are not numbers.");
      if (checked < run->rows.size() && token != run->tokens[run->token_of(checked)]) picks->resize(begun = checked);
    }
    return checked == picks->size();
  }
};

Runner::Runner(Architecture arch, Dtype cache_dtype, int tokenizer_size, const Kernels& kernels,
               std::shared_ptr<Pool> pool)
    : model(std::move(arch), cache_dtype, kernels, pool),
      vocab_size_(std::min(tokenizer_size, model.arch.vocab_size())),
      logits_(model.arch.vocab_size()),
      samplers_(pool->threads(), Sampler(kernels, model.arch.vocab_size(), vocab_size_)) {
  if (vocab_size_ < 1) throw std::invalid_argument("The tokenizer has no tokens.");
}

void Runner::forward(Plan plan) {
  abandon();
  pass_.emplace().work = std::packaged_task<void()>([this, plan = std::move(plan)]() mutable {
    for (Run& run : plan_) {
      if (run.seat) seats_[*run.seat] = std::move(run);
    }
    plan_ = std::move(plan);
    for (Run& run : plan_) recall(run);
    model.forward(plan_);
  });
  model.pool->start(*pass_);
}

void Runner::abandon() {
  if (pass_) model.pool->finish(*pass_);
  pass_.reset();
}

// Completes a run with what its seat keeps.
void Runner::recall(Run& run) {
  Run last = run.seat ? std::exchange(seats_[*run.seat], {}) : Run{};
  const auto complete = [](std::vector<int>& added, std::vector<int>& old, size_t kept) {
    if (kept > old.size()) throw std::invalid_argument("A run keeps more than its seat has.");
    old.resize(kept);
    old.insert(old.end(), added.begin(), added.end());
    added = std::move(old);
  };
  complete(run.pages, last.pages, run.kept_pages);
  if (run.rows.empty()) run.kept_output = last.output.size();
  complete(run.output, last.output, run.kept_output);
  if (run.kept_output) run.prompt = std::move(last.prompt);
}

std::vector<std::vector<Pick>> Runner::pick(const Masks& masks) {
  if (!pass_) throw std::invalid_argument("Each pick needs a forward pass before it.");
  std::future<void> outcome = pass_->work.get_future();
  abandon();
  outcome.get();
  const Plan& plan = plan_;
  const auto fits = [](const Run& run, const auto& masks) { return run.rows.size() == masks.size(); };
  if (!std::equal(plan.begin(), plan.end(), masks.begin(), masks.end(), fits)) {
    throw std::invalid_argument("Each row of each run needs a mask or None.");
  }

  std::vector<std::vector<Pick>> picks(plan.size());
  likeliest.assign(plan.size(), {});
  std::vector<Cursor> cursors;
  int states = 0;
  for (size_t i = 0; i < plan.size(); ++i) {
    picks[i].resize(plan[i].rows.size());
    if (plan[i].teaches) likeliest[i].resize(plan[i].rows.size());
    if (!picks[i].empty()) cursors.push_back({&plan[i], &masks[i], &picks[i], &likeliest[i], states});
    for (size_t row = 0; row < picks[i].size(); ++row) states += plan[i].needs_logits(row);
  }
  while (!cursors.empty()) {
    const int runs = std::min(int(cursors.size()), kWaveRuns);
    std::vector<PendingRow> wave;
    for (int i = 0; i < runs; ++i) cursors[i].advance(divide_up(kWaveRows, runs), wave);
    if (!wave.empty()) run_wave(wave);
    std::vector<Cursor> unfinished;
    for (Cursor& cursor : cursors) {
      if (!cursor.verify()) unfinished.push_back(cursor);
    }
    cursors = std::move(unfinished);
  }
  return picks;
}

void Runner::run_wave(const std::vector<PendingRow>& wave) {
  std::vector<int> states;
  for (const PendingRow& pending : wave) states.push_back(pending.state);
  logits_.reserve(wave.size());
  model.project(states, blocks_for(wave), logits_);
  model.pool->for_each(int(wave.size()), [&](int i, int thread) {
    if (wave[i].likeliest) *wave[i].likeliest = samplers_[thread].likeliest(wave[i].mask, logits_[i]);
    *wave[i].pick = samplers_[thread].pick(*wave[i].run, wave[i].row, wave[i].mask, logits_[i]);
  });
}

// The blocks of the head that some row can use. A guide often rules out nearly all of them.
std::vector<int> Runner::blocks_for(const std::vector<PendingRow>& wave) const {
  std::vector<int> blocks;
  const int words = int(mask_words());
  for (int block = 0; block < model.arch.head.blocks; ++block) {
    const auto uses = [&](const PendingRow& pending) {
      return pending.run->sampling.logprobs || (block < words && (!pending.mask || pending.mask[block]));
    };
    if (std::any_of(wave.begin(), wave.end(), uses)) blocks.push_back(block);
  }
  return blocks;
}

}  // namespace asyncspec
