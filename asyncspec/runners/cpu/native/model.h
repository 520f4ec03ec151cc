#pragma once

#include <memory>
#include <vector>

#include "cache.h"
#include "experts.h"
#include "kernels.h"
#include "multiplier.h"
#include "plan.h"
#include "pool.h"

namespace asyncspec {

// The transformer: tokens in, logits out.
class Model {
 public:
  Model(Architecture arch, Dtype cache_dtype, const Kernels& kernels, std::shared_ptr<Pool> pool);

  // Writes the plan's pages and states, and keeps a final state for each row that needs logits, in the plan's order.
  // Throws std::invalid_argument, having written nothing, if the plan would reach outside the model or the cache.
  void forward(const Plan& plan);

  // Writes the logits of final state `finals[i]` to row i of `logits`, only for the given blocks of tokens.
  void project(const std::vector<int>& finals, const std::vector<int>& blocks, const Rows& logits);

  Architecture arch;
  const Kernels& kernels;
  const std::shared_ptr<Pool> pool;
  Cache cache, window_cache;
  States states;

 private:
  void link_matrices();
  void check(const Run& run) const;
  void embed(const Plan& plan);
  void embed_for_layers(const LayerEmbedding& embedding, const std::vector<int>& tokens);
  Attention attention_of(int index) const;
  void cache_keys_and_values(int index);
  void recur(int index, const Plan& plan);
  void keep_rows_with_logits(const Plan& plan, const Rows& pending);
  void attend(const Attention& attention);
  void finish_layer(int index);
  void feed_forward(const Layer& layer, const Rows& sum);
  void weigh_rows(const Dense& dense);
  void add_layer_input(const LayerInput& input, int index, const Rows& target);

  template <class Add>
  void add_normalized(const Norm& norm, const Rows& target, const Rows& scratch, const Add& add);

  void multiply(const Rows& source, const Norm& norm, const Matrix& matrix, Epilogue epilogue, const Rows& target) {
    multiplier_.multiply(rows(), source, norm, matrix, epilogue, target);
  }
  void normalize(float* values, const Norm& norm) const {
    if (!norm.empty()) kernels.rms_norm(values, norm.data(), int(norm.size()), arch.norm_epsilon, values);
  }
  int rows() const { return static_cast<int>(locations_.size()); }

  int window_ = 0;       // the longest of any layer that has one
  int last_writer_ = 0;  // the last layer with keys and values, or a state, of its own
  Multiplier multiplier_;
  Experts experts_;

  // The layers' distinct rotary embeddings, each with its cosines and sines for the rows of the step.
  struct Rotations {
    Rope rope;
    Rows rows;
  };
  std::vector<Rotations> rotations_;
  std::vector<int> rotations_of_;  // each layer

  // A row for each token of the step.
  std::vector<TokenLocation> locations_, window_locations_;
  Rows residual_, layer_inputs_, projected_, mixed_, gated_, sum_, branch_;
  std::vector<Share> shares_;  // of a dense part with a gate

  Buffer<float> scratch_;  // of attention or a recurrence; a stretch for each thread
};

}  // namespace asyncspec
