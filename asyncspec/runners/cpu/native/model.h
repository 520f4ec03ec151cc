#pragma once

#include <memory>
#include <vector>

#include "cache.h"
#include "kernels.h"
#include "plan.h"
#include "pool.h"
#include "weights.h"

namespace asyncspec {

// The transformer: tokens in, logits out.
class Model {
 public:
  Model(Architecture arch, const Kernels& kernels, std::shared_ptr<Pool> pool);

  // Writes the plan's keys and values, and keeps a final state for each row that needs logits, in the plan's order.
  // Throws std::invalid_argument, having written nothing, if the plan would reach outside the model or the cache.
  void forward(const Plan& plan);

  // Writes the logits of final state `states[i]` to row i of `logits`, only for the given blocks of tokens.
  void project(const std::vector<int>& states, const std::vector<int>& blocks, const Rows& logits);

  const Architecture arch;
  const Kernels& kernels;
  const std::shared_ptr<Pool> pool;
  Weights weights;
  Cache cache;

 private:
  void check(const Run& run) const;
  void embed(const Plan& plan);
  void start_layer(const Attention& attention);
  void keep_rows_with_logits(const Plan& plan);
  void attend(const Attention& attention);
  void finish_layer(const Layer& layer);
  void multiply(const Rows& source, const std::vector<float>& norm, const Matrix& matrix, Epilogue epilogue,
                const Rows& target);

  template <class Source>
  void set_input(int rows, const Source& source, const std::vector<float>& norm, const Matrix& matrix);
  template <class Body>
  void for_each_row(int rows, const Body& body);

  int rows() const { return static_cast<int>(locations_.size()); }

  // A row for each token of the step.
  std::vector<TokenLocation> locations_;
  Rows residual_, rotations_, qkv_, attended_, gated_;
  Activations input_;

  // A row for each thread.
  Rows scratch_;
  Buffer<float> scores_;
};

}  // namespace asyncspec
