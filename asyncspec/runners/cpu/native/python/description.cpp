#include "description.h"

#include "tables.h"

namespace nb = nanobind;

namespace asyncspec {
namespace {

// Each method takes the object of models/architecture.py that it is named for.
class Translator {
 public:
  Translator(nb::handle weights, Packer packer) : weights_(weights), packer_(std::move(packer)) {}

  Layer layer(nb::handle object) {
    Layer layer{mixer(object.attr("mixer"))};
    if (nb::object part = object.attr("dense"); !part.is_none()) {
      layer.dense = Dense{norm(part.attr("norm")), norm(part.attr("post_norm")),
                          mlp(part.attr("mlp"), must_split(part.attr("mlp")))};
      if (nb::object gate = part.attr("gate"); !gate.is_none()) layer.dense->gate = matrix(gate);
    }
    if (nb::object part = object.attr("mixture"); !part.is_none()) layer.mixture = mixture(part);
    layer.post_norm = norm(object.attr("post_norm"));
    if (nb::object part = object.attr("input"); !part.is_none()) {
      layer.input = LayerInput{matrix(part.attr("gate")), matrix(part.attr("output")), norm(part.attr("post_norm"))};
    }
    for (float scale : vector(object.attr("scale"))) layer.scale = scale;
    return layer;
  }

  Matrix matrix(nb::handle object) { return scaled(stack({linear(object)})[0], object); }

  // The same weights, without a second copy of them, if `object` is tied to `other`.
  Matrix tied_matrix(nb::handle object, nb::handle other, const Matrix& packed) {
    return table(object).is(table(other)) ? scaled(packed, object) : matrix(object);
  }

  Norm norm(nb::handle object) const {
    if (object.is_none()) return {};
    Norm weights = vector(object.attr("weight"));
    const float offset = get<float>(object, "offset"), scale = get<float>(object, "scale");
    for (float& weight : weights) weight = (weight + offset) * scale;
    return weights;
  }

 private:
  Mixer mixer(nb::handle object) {
    Mixer mixer{norm(object.attr("norm"))};
    if (nb::hasattr(object, "qkv")) {
      mixer.attention = attention(object);
      mixer.post_norm = norm(object.attr("post_norm"));
    } else {
      mixer.delta_net = delta_net(object);
    }
    std::vector<Table> parts;
    for (nb::handle part : object.attr(mixer.attention ? "qkv" : "inputs")) parts.push_back(linear(part));
    mixer.inputs = stack(parts);
    mixer.output = matrix(object.attr("output"));
    return mixer;
  }

  DeltaNet delta_net(nb::handle object) const {
    DeltaNet net{get<int>(object, "key_heads"), get<int>(object, "value_heads"), get<int>(object, "key_dim"),
                 get<int>(object, "value_dim"), get<bool>(object, "tiled")};
    net.rates = vector(object.attr("rates"));
    if (get<bool>(object, "logarithmic")) {
      for (float& rate : net.rates) rate = float(-std::exp(std::min<double>(rate, 80)));
    }
    net.step_bias = vector(object.attr("step_bias"));
    net.output_norm = norm(object.attr("output_norm"));
    net.set_convolution(vector(object.attr("convolution")));
    return net;
  }

  SelfAttention attention(nb::handle object) const {
    SelfAttention layer{get<int>(object, "heads"), get<int>(object, "kv_heads"), get<int>(object, "head_dim"),
                        get<float>(object, "scale")};
    layer.window = get<std::optional<int>>(object, "window").value_or(kNoWindow);
    read(object, "shares", layer.shares);
    if (nb::object rope = object.attr("rope"); !rope.is_none()) {
      layer.rope = {get<std::vector<float>>(rope, "frequencies"), get<float>(rope, "scale")};
    }
    layer.query_norm = norm(object.attr("query_norm"));
    layer.key_norm = norm(object.attr("key_norm"));
    if (get<bool>(object, "normalizes_values")) layer.value_norm.assign(layer.head_dim, 1);
    layer.sinks = vector(object.attr("sinks"));
    read(object, "gated", layer.gated);
    return layer;
  }

  Mixture mixture(nb::handle object) {
    Mixture mixture{norm(object.attr("norm")), norm(object.attr("router_norm")), norm(object.attr("post_norm"))};
    mixture.router = matrix(object.attr("router"));
    read(object, "chosen", mixture.chosen);
    read(object, "renormalized", mixture.renormalized);
    mixture.expert_scales = vector(object.attr("expert_scales"));
    bool split = false;
    for (nb::handle expert : object.attr("experts")) split |= must_split(expert);
    for (nb::handle expert : object.attr("experts")) mixture.experts.push_back(mlp(expert, split));
    mixture.uniform = std::all_of(mixture.experts.begin(), mixture.experts.end(), [&](const Mlp& expert) {
      return expert.gate_up.takes_inputs_as(mixture.experts[0].gate_up) &&
             expert.up.takes_inputs_as(mixture.experts[0].up);
    });
    return mixture;
  }

  bool must_split(nb::handle mlp) const { return linear(mlp.attr("gate")).form != linear(mlp.attr("up")).form; }

  Mlp mlp(nb::handle object, bool split) {
    if (split) return {matrix(object.attr("gate")), matrix(object.attr("down")), matrix(object.attr("up"))};
    const Table gate = linear(object.attr("gate")), up = linear(object.attr("up"));
    Matrix gate_up = [&] {
      nb::gil_scoped_release release;
      return packer_.interleave(gate, up);
    }();
    return {std::move(gate_up), matrix(object.attr("down"))};
  }

  std::vector<Matrix> stack(const std::vector<Table>& parts) {
    nb::gil_scoped_release release;
    return packer_.stack(parts);
  }

  static Matrix scaled(Matrix matrix, nb::handle linear) {
    read(linear, "scale", matrix.scale);
    matrix.cap = get<std::optional<float>>(linear, "cap").value_or(0);
    return matrix;
  }

  nb::object table(nb::handle linear) const { return weights_.attr("tables")[linear.attr("weight")]; }

  Table linear(nb::handle object) const {
    Table weights = to_table(table(object));
    weights.bias = vector(object.attr("bias"));
    return weights;
  }

  std::vector<float> vector(nb::handle weight) const {
    return weight.is_none() ? std::vector<float>() : nb::cast<std::vector<float>>(weights_.attr("vector")(weight));
  }

  nb::handle weights_;
  Packer packer_;
};

}  // namespace

Architecture pack_architecture(nb::handle description, nb::handle weights, bool fills, const Kernels& kernels,
                               Pool& pool, nb::handle on_layer) {
  Architecture arch{get<float>(description, "norm_epsilon")};
  const nb::object activation = description.attr("activation");
  arch.activation = {get<float>(activation, "slope"), get<float>(activation, "cubic"), get<float>(activation, "limit"),
                     get<float>(activation, "offset")};
  Translator translate(weights, Packer(kernels, pool, arch.memory, fills));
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
