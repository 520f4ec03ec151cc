#include "states.h"

#include <limits>
#include <set>
#include <unordered_map>

#include "cache.h"

namespace asyncspec {
namespace {

Buffer<float> buffer_for(size_t count, size_t size) {
  if (size && count > std::numeric_limits<ptrdiff_t>::max() / sizeof(float) / size) throw std::bad_alloc();
  return Buffer<float>(count * size);
}

}  // namespace

States::States(const std::vector<Layer>& layers) {
  for (const Layer& layer : layers) {
    offsets_.push_back(size_);
    if (const auto& net = layer.mixer.delta_net) {
      size_.state += size_t(net->value_heads) * net->state_size();
      size_.row += size_t(net->value_heads) * net->row_size();
    }
  }
}

void States::allocate(int live, int saved, int log_rows) {
  live_count_ = saved_count_ = 0;
  live_ = buffer_for(live, size_.state);
  saved_ = buffer_for(saved, size_.state);
  logs_ = buffer_for(size_t(live) * log_rows, size_.row);
  live_count_ = live, saved_count_ = saved, log_rows_ = log_rows;
}

void States::check(const Plan& plan) const {
  std::set<int> live;
  std::unordered_map<int, const Run*> writers;  // of saved states
  for (const Run& run : plan) {
    require(run.state.has_value() == (size_.state > 0), "A run needs a state if, and only if, the model has one.");
    if (!run.state) continue;
    check(run);
    require(live.insert(run.state->live).second, "Two runs have one live state.");
    for (const auto& [position, saved] : run.state->saves) {
      require(writers.emplace(saved, &run).first->second == &run, "Two runs write one saved state.");
    }
  }
  for (const Run& run : plan) {
    const auto writer = run.state && run.state->source ? writers.find(*run.state->source) : writers.end();
    require(writer == writers.end() || writer->second == &run, "A run reads a saved state that another writes.");
  }
}

void States::check(const Run& run) const {
  const StateUse& use = *run.state;
  const auto exists = [](int index, int count) {
    require(0 <= index && index < count, "A run names a state that does not exist.");
  };
  exists(use.live, live_count_);
  require(0 <= use.since && use.since <= run.start && use.since <= use.until && use.until <= run.end(),
          "A state must stand at or before its run's start, and be left between there and the run's end.");
  require(run.start - use.since <= log_rows_ && run.end() - use.until <= log_rows_,
          "A run needs more rows than a state's log has.");
  if (use.source) exists(*use.source, saved_count_);
  require(!use.source || use.since == run.start, "A saved state must stand at its run's start.");
  int last = use.since;
  for (const auto& [position, saved] : use.saves) {
    exists(saved, saved_count_);
    require(std::exchange(last, position) < position && position <= use.until && position % kPageSize == 0,
            "A state is saved at rising page boundaries, which it must reach.");
  }
}

}  // namespace asyncspec
