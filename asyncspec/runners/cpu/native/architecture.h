// A model as models/architecture.py describes it, with its weights packed. That file explains the fields.
#pragma once

#include <optional>
#include <vector>

#include "matrix.h"
#include "memory.h"

namespace asyncspec {

using Norm = std::vector<float>;  // the weights of an RMS norm; empty for none

constexpr int kNoWindow = 1 << 30;

struct Rope {
  std::vector<float> frequencies;  // empty for none
  float scale = 1;

  bool operator==(const Rope&) const = default;
};

struct SelfAttention {
  int heads, kv_heads, head_dim;
  float scale;
  int window = kNoWindow;
  std::optional<int> shares;
  Rope rope;
  Norm norm, query_norm, key_norm, value_norm, post_norm;
  std::vector<float> sinks;  // empty for none
  std::vector<Matrix> qkv;   // one, unless the parts are packed differently
  Matrix output;

  bool slides() const { return window != kNoWindow; }
  int heads_per_kv() const { return heads / kv_heads; }
  int q_size() const { return heads * head_dim; }
  int kv_size() const { return kv_heads * head_dim; }
};

struct Mlp {
  Matrix gate_up, down;
  Matrix up;  // if it is packed differently from the gate, which `gate_up` then holds alone

  bool split() const { return up.outputs; }
  Epilogue gating() const { return split() ? Epilogue::gate_output : Epilogue::gate; }
};

struct Dense {
  Norm norm, post_norm;
  Mlp mlp;
};

struct Mixture {
  Norm norm, router_norm, post_norm;
  Matrix router;
  int chosen;
  bool renormalized;
  std::vector<float> expert_scales;  // empty for none
  std::vector<Mlp> experts;          // all of one size, and all split or none
  bool uniform = false;              // whether all the experts take their inputs in one form
};

struct LayerInput {
  Matrix gate, output;
  Norm post_norm;
};

struct Layer {
  SelfAttention attention;
  std::optional<Dense> dense;
  std::optional<Mixture> mixture;
  Norm post_norm;
  std::optional<LayerInput> input;
  float scale = 1;
};

struct LayerEmbedding {
  Matrix table, projection;
  Norm norm;
};

struct Architecture {
  float norm_epsilon;
  Activation activation;
  Matrix embedding;
  std::optional<LayerEmbedding> layer_embedding;
  std::vector<Layer> layers;
  Norm norm;
  Matrix head;
  Arena memory;  // of the matrices

  int vocab_size() const { return head.outputs; }
  int hidden_size() const { return head.inputs; }
};

}  // namespace asyncspec
