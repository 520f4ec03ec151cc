// The states of the recurrent layers; see StateUse in types/plan.py.
#pragma once

#include <algorithm>
#include <vector>

#include "architecture.h"
#include "memory.h"
#include "plan.h"

namespace asyncspec {

// A state is [layer][value head], and a log is [layer][value head][position % log_rows]. DeltaNet gives the sizes.
class States {
 public:
  explicit States(const std::vector<Layer>& layers);

  void allocate(int live, int saved, int log_rows);

  // Throws std::invalid_argument if the plan would reach outside the states, or if its runs would race for one.
  void check(const Plan& plan) const;

  size_t state_bytes() const { return size_.state * sizeof(float); }
  size_t log_row_bytes() const { return size_.row * sizeof(float); }

  // One value head's part of every state and log.
  class Head {
   public:
    Head(const States& states, int layer, int head, const DeltaNet& net)
        : states_(states),
          state_(states.offsets_[layer].state + size_t(head) * net.state_size()),
          row_(states.offsets_[layer].row + size_t(head) * net.row_size()),
          row_size_(net.row_size()) {}

    float* live(int index) const { return states_.live_.data() + index * states_.size_.state + state_; }
    float* saved(int index) const { return states_.saved_.data() + index * states_.size_.state + state_; }
    float* logged(int index, int position) const {
      const int rows = states_.log_rows_;
      return states_.logs_.data() + (index * states_.size_.row + row_) * rows + position % rows * row_size_;
    }

   private:
    const States& states_;
    size_t state_, row_, row_size_;
  };

 private:
  struct Floats {
    size_t state = 0, row = 0;
  };

  void check(const Run& run) const;

  std::vector<Floats> offsets_;  // of each layer
  Floats size_;
  Buffer<float> live_, saved_, logs_;
  int live_count_ = 0, saved_count_ = 0, log_rows_ = 0;
};

// One value head's recurrence over one run.
struct Recurrence {
  static constexpr int kRows = 64;  // that are prepared at a time

  // In floats: a state, and the rows before and after the convolution.
  static size_t scratch_size(const DeltaNet& net) {
    return net.state_size() + net.history_size() + size_t(2 * kRows) * net.row_size();
  }

  const DeltaNet& net;
  int head;
  float norm_epsilon;
  States::Head states;
  const Run& run;
  int first_row;  // of the run, in the two below
  const Rows& inputs;
  const Rows& output;
};

}  // namespace asyncspec
