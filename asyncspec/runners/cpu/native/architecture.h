// A model as models/architecture.py describes it, with its weights packed. That file explains the fields.
#pragma once

#include <array>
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
  Norm query_norm, key_norm, value_norm;
  std::vector<float> sinks;  // empty for none
  bool gated = false;

  bool slides() const { return window != kNoWindow; }
  int heads_per_kv() const { return heads / kv_heads; }
  int q_size() const { return heads * head_dim; }
  int kv_size() const { return kv_heads * head_dim; }
  int first_gate() const { return q_size() + (shares ? 0 : 2 * kv_size()); }
};

// Value heads share nothing at run time: each has its own copy of its key head's part of the convolution and of a log.
// A head's row is its query, key, value, strength and step. Its state is the last `taps - 1` rows, and then its matrix.
struct DeltaNet {
  int key_heads, value_heads, key_dim, value_dim;
  bool tiled;
  std::vector<float> rates, step_bias;  // a rate is never a logarithm here
  Norm output_norm;
  int taps = 0;
  std::vector<float> convolution;  // [value head][tap][row]

  int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  int first_strength() const { return channels() + value_heads * value_dim; }
  int head_channels() const { return 2 * key_dim + value_dim; }
  int row_size() const { return round_up(head_channels() + 2, 16); }
  int history_size() const { return (taps - 1) * row_size(); }
  int state_size() const { return history_size() + key_dim * round_up(value_dim, kGroup); }

  struct Channels {
    int first, count;
  };

  // Those of a value head's query, key and value.
  std::array<Channels, 3> channels_of(int head) const {
    const int key_head = tiled ? head % key_heads : head / (value_heads / key_heads);
    return {{{key_head * key_dim, key_dim},
             {(key_heads + key_head) * key_dim, key_dim},
             {2 * key_heads * key_dim + head * value_dim, value_dim}}};
  }

  // From [channel][tap].
  void set_convolution(const std::vector<float>& weights) {
    taps = int(weights.size()) / channels();
    convolution.assign(size_t(value_heads) * taps * row_size(), 0);
    for (int row = 0; row < value_heads * taps; ++row) {
      float* target = &convolution[size_t(row) * row_size()];
      for (const auto [first, count] : channels_of(row / taps)) {
        for (int channel = first; channel < first + count; ++channel) *target++ = weights[channel * taps + row % taps];
      }
    }
  }
};

// What the two kinds have in common, and one of them.
struct Mixer {
  Norm norm, post_norm;
  std::vector<Matrix> inputs;  // one, unless the parts are packed differently
  Matrix output;
  std::optional<SelfAttention> attention;
  std::optional<DeltaNet> delta_net;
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
  std::optional<Matrix> gate;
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
  Mixer mixer;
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
