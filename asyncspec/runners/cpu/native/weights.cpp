#include "weights.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <stdexcept>

namespace asyncspec {
namespace {

std::runtime_error damaged(const std::string& name) {
  return std::runtime_error(name + " is unreadable, or holds a number that is not finite");
}

bool read_bytes(const Tensor& tensor, size_t skip, size_t size, std::byte* target) {
  for (size_t done = 0; done < size;) {
    const ssize_t got = pread(tensor.file, target + done, size - done, tensor.offset + skip + done);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return false;
    done += got;
  }
  return true;
}

}  // namespace

// One linear module of the checkpoint. It fills a whole matrix, or part of a fused one such as qkv.
struct Weights::Part {
  std::string name;
  int outputs;
  int first = 0;             // the index of its first output in the matrix
  bool interleaved = false;  // gate_proj and up_proj alternate by half blocks, for Epilogue::gate

  int place_of(int output) const { return first + output + (interleaved ? output / (kBlock / 2) * (kBlock / 2) : 0); }
};

Weights::Weights(const Architecture& arch, const Kernels& kernels, Pool& pool)
    : layers(arch.layers()), arch_(arch), kernels_(kernels), pool_(pool) {
  std::vector<Matrix*> matrices;
  const auto add = [&](Matrix& matrix, int inputs, int outputs) {
    matrix = Matrix(arch.dtype, inputs, outputs);
    if (!matrices.empty()) matrices.back()->next = &matrix;
    matrices.push_back(&matrix);
  };
  for (Layer& layer : layers) {
    add(layer.qkv, arch.hidden_size, arch.qkv_size());
    add(layer.attention_output, arch.q_size(), arch.hidden_size);
    add(layer.gate_up, arch.hidden_size, 2 * arch.intermediate_size);
    add(layer.down, arch.intermediate_size, arch.hidden_size);
  }
  add(head, arch.hidden_size, arch.vocab_size);

  size_t bytes = 0;
  for (const Matrix* matrix : matrices) bytes += matrix->bytes();
  memory_ = Buffer<std::byte>(bytes);
  std::byte* next = memory_.data();
  for (Matrix* matrix : matrices) matrix->data = std::exchange(next, next + matrix->bytes());
}

void Weights::load_layer(int index, const Tensors& tensors) {
  Layer& layer = layers.at(index);
  const int hidden = arch_.hidden_size, inner = arch_.intermediate_size, q = arch_.q_size(), kv = arch_.kv_size();
  layer.attention_norm = read_vector(tensors, "input_layernorm.weight", hidden);
  layer.mlp_norm = read_vector(tensors, "post_attention_layernorm.weight", hidden);
  if (tensors.contains("self_attn.q_norm.weight")) {
    layer.q_norm = read_vector(tensors, "self_attn.q_norm.weight", arch_.head_dim);
    layer.k_norm = read_vector(tensors, "self_attn.k_norm.weight", arch_.head_dim);
  }
  load_part(layer.qkv, tensors, {"self_attn.q_proj", q});
  load_part(layer.qkv, tensors, {"self_attn.k_proj", kv, q});
  load_part(layer.qkv, tensors, {"self_attn.v_proj", kv, q + kv});
  load_part(layer.attention_output, tensors, {"self_attn.o_proj", hidden});
  load_part(layer.gate_up, tensors, {"mlp.gate_proj", inner, 0, true});
  load_part(layer.gate_up, tensors, {"mlp.up_proj", inner, kBlock / 2, true});
  load_part(layer.down, tensors, {"mlp.down_proj", hidden});
}

void Weights::load_ends(const Tensors& tensors) {
  final_norm = read_vector(tensors, "norm.weight", arch_.hidden_size);
  embedding = head;
  if (tensors.contains("lm_head.weight")) {
    embedding_memory_ = Buffer<std::byte>(embedding.bytes());
    embedding.data = embedding_memory_.data();
    load_part(head, tensors, {"lm_head", arch_.vocab_size});
  }
  load_part(embedding, tensors, {"embed_tokens", arch_.vocab_size});
}

bool Weights::loaded() const {
  const auto missing = [](const Layer& layer) { return layer.mlp_norm.empty(); };
  return !final_norm.empty() && std::none_of(layers.begin(), layers.end(), missing);
}

void Weights::load_part(Matrix& matrix, const Tensors& tensors, const Part& part) {
  const Tensor& tensor = tensors.at(part.name + ".weight");
  const size_t row_bytes = matrix.inputs * size_of(tensor.dtype);
  std::vector<std::vector<std::byte>> chunks(pool_.threads(), std::vector<std::byte>(kBlock * row_bytes));
  std::vector<std::vector<float>> widened(pool_.threads(), std::vector<float>(matrix.groups * kGroup));
  std::atomic<bool> intact = true;
  pool_.for_each(divide_up(part.outputs, kBlock), [&](int task, int thread) {
    const int first = task * kBlock, count = std::min(kBlock, part.outputs - first);
    float* weights = widened[thread].data();
    if (!read_bytes(tensor, first * row_bytes, count * row_bytes, chunks[thread].data())) intact = false;
    for (int row = 0; row < count; ++row) {
      if (!kernels_.widen(tensor.dtype, &chunks[thread][row * row_bytes], matrix.inputs, weights)) intact = false;
      kernels_.pack(matrix, part.place_of(first + row), weights);
    }
  });
  if (!intact) throw damaged(part.name + ".weight");

  if (!tensors.contains(part.name + ".bias")) return;
  const std::vector<float> bias = read_vector(tensors, part.name + ".bias", part.outputs);
  matrix.bias.resize(matrix.blocks * kBlock);
  for (int output = 0; output < part.outputs; ++output) matrix.bias[part.place_of(output)] = bias[output];
}

std::vector<float> Weights::read_vector(const Tensors& tensors, const std::string& name, int size) const {
  const Tensor& tensor = tensors.at(name);
  std::vector<std::byte> bytes(size * size_of(tensor.dtype));
  std::vector<float> values(size);
  if (!read_bytes(tensor, 0, bytes.size(), bytes.data()) ||
      !kernels_.widen(tensor.dtype, bytes.data(), size, values.data())) {
    throw damaged(name);
  }
  return values;
}

}  // namespace asyncspec
