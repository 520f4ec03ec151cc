#pragma once

#include <vector>

#include "multiplier.h"

namespace asyncspec {

// Runs a mixture of experts. Each pair of a row and an expert that it chose has a slot, and the slots are sorted by
// expert, so a step reads each chosen expert's weights once.
class Experts {
 public:
  Experts(Multiplier& multiplier, const std::vector<Layer>& layers);

  // Adds the mixture's results to `target`, which may be `source`. A row's experts are added in rising order.
  void run(const Mixture& mixture, int rows, const Rows& source, const Rows& target);

 private:
  struct Choice {
    int expert;
    float weight;
  };
  struct Group {
    const Mlp* expert;
    int slots;
    Tiles tiles;
  };

  void route(const Mixture& mixture, int rows, const Rows& source);
  void assign_slots(const Mixture& mixture);
  void tile_input(Matrix Mlp::* part);
  void multiply_up(Matrix Mlp::* part, Epilogue epilogue);
  void multiply_down(const Rows& target);

  Multiplier& multiplier_;
  Rows scores_;                  // of the router, for each row
  std::vector<Choice> choices_;  // [row][chosen]
  std::vector<int> slots_;       // of each choice
  std::vector<Group> groups_;    // one for each expert that some row chose
  std::vector<Share> shares_;    // for each slot
  Rows gated_;                   // for each slot
};

}  // namespace asyncspec
