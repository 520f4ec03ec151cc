#include "experts.h"

namespace asyncspec {
namespace {

template <class Size>
int largest(const std::vector<Layer>& layers, const Size& size) {
  int most = 0;
  for (const Layer& layer : layers) most = std::max(most, layer.mixture ? size(*layer.mixture) : 0);
  return most;
}

}  // namespace

Experts::Experts(Multiplier& multiplier, const std::vector<Layer>& layers)
    : multiplier_(multiplier),
      scores_(largest(layers, [](const Mixture& mixture) { return mixture.router.outputs; })),
      gated_(largest(layers, [](const Mixture& mixture) { return mixture.experts[0].down.inputs; })) {}

void Experts::run(const Mixture& mixture, int rows, const Rows& source, const Rows& target) {
  const Mlp& shape = mixture.experts[0];
  route(mixture, rows, source);
  assign_slots(mixture);

  tile_input(shape.gate_up);
  multiplier_.for_each_row(rows, [&](int row, int thread) {
    const std::span slots(&slots_[row * mixture.chosen], mixture.chosen);
    multiplier_.set_input(slots, source[row], mixture.norm, shape.gate_up, thread);
  });
  multiply_up();

  tile_input(shape.down);
  multiplier_.for_each_row(int(slots_.size()), [&](int slot, int thread) {
    multiplier_.set_input({&slot, 1}, gated_[slot], {}, shape.down, thread);
  });
  multiply_down(target);
}

// Each row chooses the experts with the highest scores; the lower expert wins a tie. A softmax gives their weights.
void Experts::route(const Mixture& mixture, int rows, const Rows& source) {
  scores_.reserve(rows);
  choices_.resize(size_t(rows) * mixture.chosen);
  multiplier_.multiply(rows, source, mixture.router_norm, mixture.router, Epilogue::store, scores_);
  multiplier_.for_each_row(rows, [&](int row, int) {
    const std::span scores(scores_[row], mixture.experts.size());
    const std::span choices(&choices_[row * mixture.chosen], mixture.chosen);
    const double peak = *std::max_element(scores.begin(), scores.end());
    double total = 0;
    for (Choice& choice : choices) {
      const auto best = std::max_element(scores.begin(), scores.end());
      choice = {int(best - scores.begin()), float(std::exp(std::exchange(*best, -kInfinity) - peak))};
      total += choice.weight;
    }
    for (size_t i = 0; i < scores.size() && !mixture.renormalized; ++i) total += std::exp(scores[i] - peak);
    for (Choice& choice : choices) {
      choice.weight *= float((mixture.expert_scales.empty() ? 1 : mixture.expert_scales[choice.expert]) / total);
    }
  });
}

// A counting sort of the choices.
void Experts::assign_slots(const Mixture& mixture) {
  std::vector<int> next(mixture.experts.size());
  for (const Choice& choice : choices_) ++next[choice.expert];
  groups_.clear();
  for (int expert = 0, first = 0; expert < std::ssize(next); ++expert) {
    if (next[expert]) groups_.push_back({&mixture.experts[expert], next[expert], {}});
    first += std::exchange(next[expert], first);
  }
  slots_.resize(choices_.size());
  shares_.resize(choices_.size());
  gated_.reserve(choices_.size());
  for (int i = 0; i < std::ssize(choices_); ++i) {
    slots_[i] = next[choices_[i].expert]++;
    shares_[slots_[i]] = {i / mixture.chosen, choices_[i].weight};
  }
}

// Shapes the input as a row for each slot, in tiles that never span two experts.
void Experts::tile_input(const Matrix& matrix) {
  multiplier_.input.reset(int(slots_.size()), matrix);
  for (Group& group : groups_) group.tiles = multiplier_.input.add_tiles(group.slots, multiplier_.kernels.tile_rows);
}

// A task is one block of one expert.
void Experts::multiply_up() {
  const int blocks = groups_[0].expert->gate_up.blocks, tasks = blocks * int(groups_.size());
  multiplier_.pool.for_each(tasks, [&](int task, int thread) {
    const Group& group = groups_[task / blocks];
    const std::byte* upcoming = multiplier_.ends_share(task, tasks, thread)
                                    ? multiplier_.first_block(groups_[0].expert->down, thread)
                                    : groups_[(task + 1) / blocks].expert->gate_up.block((task + 1) % blocks);
    const Product product = multiplier_.product(group.tiles, group.expert->gate_up, Epilogue::gate, gated_);
    multiplier_.kernels.multiply(product, task % blocks, upcoming);
  });
}

// A task is one block of every expert in turn, which fixes the order of the additions.
void Experts::multiply_down(const Rows& target) {
  const Matrix& first = groups_[0].expert->down;
  multiplier_.pool.for_each(first.blocks, [&](int block, int thread) {
    for (size_t i = 0; i < groups_.size(); ++i) {
      const std::byte* upcoming = i + 1 < groups_.size() ? groups_[i + 1].expert->down.block(block)
                                                         : multiplier_.block_after(first, block, thread);
      Product product = multiplier_.product(groups_[i].tiles, groups_[i].expert->down, Epilogue::add_share, target);
      product.shares = shares_.data();
      multiplier_.kernels.multiply(product, block, upcoming);
    }
  });
}

}  // namespace asyncspec
