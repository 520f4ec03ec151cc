#pragma once

#include <map>
#include <string>
#include <vector>

#include "architecture.h"
#include "kernels.h"
#include "pool.h"

namespace asyncspec {

// A row-major tensor in an open file. The caller has checked its shape.
struct Tensor {
  int file;
  int64_t offset;
  Dtype dtype;
};

// Keyed by the checkpoint's names, without the prefix of the model or the layer.
using Tensors = std::map<std::string, Tensor>;

struct Layer {
  std::vector<float> attention_norm, mlp_norm;
  std::vector<float> q_norm, k_norm;  // empty if the model has none
  Matrix qkv, attention_output, gate_up, down;
};

// A model's packed weights. Tensors are read a few rows at a time, so loading needs almost no extra memory.
class Weights {
 public:
  Weights(const Architecture& arch, const Kernels& kernels, Pool& pool);

  void load_layer(int index, const Tensors& tensors);
  void load_ends(const Tensors& tensors);  // the embedding, the final norm and, unless it is tied, the head
  bool loaded() const;

  std::vector<Layer> layers;
  std::vector<float> final_norm;
  Matrix embedding, head;

 private:
  struct Part;

  void load_part(Matrix& matrix, const Tensors& tensors, const Part& part);
  std::vector<float> read_vector(const Tensors& tensors, const std::string& name, int size) const;

  const Architecture& arch_;
  const Kernels& kernels_;
  Pool& pool_;
  Buffer<std::byte> memory_;            // the layers and the head, in the order of use
  Buffer<std::byte> embedding_memory_;  // empty if the head is tied
};

}  // namespace asyncspec
