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

  const auto multiply_source = [&](Matrix Mlp::* part, Epilogue epilogue) {
    tile_input(part);
    multiplier_.for_each_row(rows, [&](int row, int thread) {
      const size_t together = mixture.uniform ? mixture.chosen : 1;
      for (int i = row * mixture.chosen; i < (row + 1) * mixture.chosen; i += together) {
        const Mlp& expert = mixture.experts[choices_[i].expert];
        multiplier_.set_input({&slots_[i], together}, source[row], mixture.norm, expert.*part, thread);
      }
    });
    multiply_up(part, epilogue);
  };
  if (shape.split()) multiply_source(&Mlp::up, Epilogue::store);
  multiply_source(&Mlp::gate_up, shape.gating());

  tile_input(&Mlp::down);
  multiplier_.for_each_row(int(slots_.size()), [&](int i, int thread) {
    multiplier_.set_input({&slots_[i], 1}, gated_[slots_[i]], {}, mixture.experts[choices_[i].expert].down, thread);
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
void Experts::tile_input(Matrix Mlp::* part) {
  multiplier_.input.reset(int(slots_.size()), groups_[0].expert->*part);
  for (Group& group : groups_) group.tiles = multiplier_.add_tiles(group.slots, group.expert->*part);
}

// A task is one block of one expert.
void Experts::multiply_up(Matrix Mlp::* part, Epilogue epilogue) {
  const int blocks = (groups_[0].expert->*part).blocks, tasks = blocks * int(groups_.size());
  multiplier_.pool.for_each(tasks, [&](int task, int thread) {
    const Group& group = groups_[task / blocks];
    const std::byte* upcoming = multiplier_.ends_share(task, tasks, thread)
                                    ? multiplier_.first_block(groups_[0].expert->down, thread)
                                    : (groups_[(task + 1) / blocks].expert->*part).block((task + 1) % blocks);
    const Product product = multiplier_.product(group.tiles, group.expert->*part, epilogue, gated_);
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
