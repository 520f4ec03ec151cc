#include "description.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "../packer.h"

namespace nb = nanobind;

namespace asyncspec {
namespace {

template <class T>
T get(nb::handle object, const char* name) {
  T value;
  read(object, name, value);
  return value;
}

Dtype to_dtype(const std::string& name) {
  static const std::map<std::string, Dtype> dtypes = {
      {"BF16", Dtype::bfloat16}, {"F16", Dtype::float16}, {"F32", Dtype::float32}};
  return dtypes.at(name);
}

// Each method takes the object of models/architecture.py that it is named for.
class Translator {
 public:
  Translator(nb::handle tensors, bool quantized, Packer packer)
      : tensors_(tensors), quantized_(quantized), packer_(std::move(packer)) {}

  Layer layer(nb::handle object) {
    Layer layer{attention(object.attr("attention"))};
    if (nb::object part = object.attr("dense"); !part.is_none()) {
      layer.dense = Dense{norm(part.attr("norm")), norm(part.attr("post_norm")), mlp(part.attr("mlp"))};
    }
    if (nb::object part = object.attr("mixture"); !part.is_none()) layer.mixture = mixture(part);
    layer.post_norm = norm(object.attr("post_norm"));
    if (nb::object part = object.attr("input"); !part.is_none()) {
      layer.input = LayerInput{matrix(part.attr("gate")), matrix(part.attr("output")), norm(part.attr("post_norm"))};
    }
    for (float scale : vector(object.attr("scale"))) layer.scale = scale;
    return layer;
  }

  Matrix matrix(nb::handle object) { return scaled(stack({linear(object)}, quantized_), object); }

  // The same weights, without a second copy of them, if `object` is tied to `other`.
  Matrix tied_matrix(nb::handle object, nb::handle other, const Matrix& packed) {
    const Weight own = weight(object.attr("weight")), theirs = weight(other.attr("weight"));
    return own.file == theirs.file && own.offset == theirs.offset ? scaled(packed, object) : matrix(object);
  }

  Norm norm(nb::handle object) const {
    if (object.is_none()) return {};
    Norm weights = vector(object.attr("weight"));
    const float offset = get<float>(object, "offset"), scale = get<float>(object, "scale");
    for (float& weight : weights) weight = (weight + offset) * scale;
    return weights;
  }

 private:
  SelfAttention attention(nb::handle object) {
    SelfAttention layer{get<int>(object, "heads"), get<int>(object, "kv_heads"), get<int>(object, "head_dim"),
                        get<float>(object, "scale")};
    layer.window = get<std::optional<int>>(object, "window").value_or(kNoWindow);
    read(object, "shares", layer.shares);
    if (nb::object rope = object.attr("rope"); !rope.is_none()) {
      layer.rope = {get<std::vector<float>>(rope, "frequencies"), get<float>(rope, "scale")};
    }
    layer.norm = norm(object.attr("norm"));
    layer.query_norm = norm(object.attr("query_norm"));
    layer.key_norm = norm(object.attr("key_norm"));
    if (get<bool>(object, "normalizes_values")) layer.value_norm.assign(layer.head_dim, 1);
    layer.post_norm = norm(object.attr("post_norm"));
    layer.sinks = vector(object.attr("sinks"));
    std::vector<Linear> parts;
    for (nb::handle part : object.attr("qkv")) parts.push_back(linear(part));
    layer.qkv = stack(parts, quantized_);
    layer.output = matrix(object.attr("output"));
    return layer;
  }

  Mixture mixture(nb::handle object) {
    Mixture mixture{norm(object.attr("norm")), norm(object.attr("router_norm")), norm(object.attr("post_norm"))};
    // Never quantized: it is small, and a slight change of its scores would change the experts.
    mixture.router = stack({linear(object.attr("router"))}, false);
    read(object, "chosen", mixture.chosen);
    read(object, "renormalized", mixture.renormalized);
    mixture.expert_scales = vector(object.attr("expert_scales"));
    for (nb::handle expert : object.attr("experts")) mixture.experts.push_back(mlp(expert));
    return mixture;
  }

  Mlp mlp(nb::handle object) {
    const Linear gate = linear(object.attr("gate")), up = linear(object.attr("up"));
    Matrix gate_up = [&] {
      nb::gil_scoped_release release;
      return packer_.interleave(gate, up, quantized_);
    }();
    return {std::move(gate_up), matrix(object.attr("down"))};
  }

  Matrix stack(const std::vector<Linear>& parts, bool quantized) {
    nb::gil_scoped_release release;
    return packer_.stack(parts, quantized);
  }

  static Matrix scaled(Matrix matrix, nb::handle linear) {
    read(linear, "scale", matrix.scale);
    matrix.cap = get<std::optional<float>>(linear, "cap").value_or(0);
    return matrix;
  }

  Linear linear(nb::handle object) const {
    const nb::object bias = object.attr("bias");
    return {weight(object.attr("weight")), bias.is_none() ? std::nullopt : std::optional(weight(bias))};
  }

  std::vector<float> vector(nb::handle object) const {
    return object.is_none() ? std::vector<float>() : packer_.vector(weight(object));
  }

  Weight weight(nb::handle object) const {
    const nb::object name = object.attr("name"), tensor = tensors_[name];
    const Dtype dtype = to_dtype(get<std::string>(tensor, "dtype"));
    const int64_t offset = get<int64_t>(tensor, "offset") + get<int64_t>(object, "offset") * size_of(dtype);
    const auto shape = get<std::vector<int>>(object, "shape");
    const auto strides = get<std::vector<int64_t>>(object, "strides");
    const int rows = shape.size() > 1 ? shape[0] : 1;
    return {nb::cast<std::string>(name),
            get<int>(tensor, "file"),
            offset,
            dtype,
            rows,
            shape.back(),
            strides[0],
            strides.back()};
  }

  nb::handle tensors_;
  bool quantized_;
  Packer packer_;
};

}  // namespace

Architecture pack_architecture(nb::handle description, nb::handle tensors, bool quantized, const Kernels& kernels,
                               Pool& pool, nb::handle on_layer) {
  Architecture arch{get<float>(description, "norm_epsilon")};
  const nb::object activation = description.attr("activation");
  arch.activation = {get<float>(activation, "slope"), get<float>(activation, "cubic"), get<float>(activation, "limit"),
                     get<float>(activation, "offset")};
  Translator translate(tensors, quantized, Packer(kernels, pool, arch.memory));
  for (nb::handle layer : description.attr("layers")) {
    arch.layers.push_back(translate.layer(layer));
    on_layer();
  }
  arch.norm = translate.norm(description.attr("norm"));
  arch.head = translate.matrix(description.attr("head"));
  arch.embedding = translate.tied_matrix(description.attr("embedding"), description.attr("head"), arch.head);
  if (nb::object part = description.attr("layer_embedding"); !part.is_none()) {
    arch.layer_embedding = LayerEmbedding{translate.matrix(part.attr("table")),
                                          translate.matrix(part.attr("projection")), translate.norm(part.attr("norm"))};
  }
  return arch;
}

}  // namespace asyncspec
