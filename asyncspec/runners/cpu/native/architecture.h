#pragma once

#include <vector>

#include "matrix.h"

namespace asyncspec {

// The dimensions of a Llama-family decoder, copied from the Architecture of models/architecture.py.
struct Architecture {
  int vocab_size;
  int hidden_size;
  int intermediate_size;
  int heads;
  int kv_heads;
  int head_dim;
  float norm_epsilon;
  std::vector<int> windows;        // for each layer, how many positions a token attends to, its own included
  std::vector<float> frequencies;  // of the rotary embedding, head_dim / 2 of them
  Dtype dtype;                     // of the packed weights

  int layers() const { return static_cast<int>(windows.size()); }
  int heads_per_kv() const { return heads / kv_heads; }
  int q_size() const { return heads * head_dim; }
  int kv_size() const { return kv_heads * head_dim; }
  int qkv_size() const { return q_size() + 2 * kv_size(); }
};

}  // namespace asyncspec
