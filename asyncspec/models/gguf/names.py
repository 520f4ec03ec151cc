"""Gives each weight of an Architecture the name and the place that it has in a GGUF file."""

from collections.abc import Collection

from msgspec.structs import asdict, replace

from asyncspec.models.architecture import (
    Architecture,
    DeltaNet,
    Dense,
    Layer,
    LayerEmbedding,
    LayerInput,
    Linear,
    Mixture,
    Mlp,
    Norm,
    SelfAttention,
)
from asyncspec.models.gguf.model import GgufModel
from asyncspec.models.weight import Weight


def renamed(architecture: Architecture, model: GgufModel) -> Architecture:
    """Where files differ, the names that are present decide."""
    present, blocks = model.entries, model.get(f"{model.get('general.architecture', str)}.block_count", int)
    names = _Names("", present)
    embedding = names.linear(architecture.embedding, "token_embd")
    tables = architecture.layer_embedding and LayerEmbedding(
        names.linear(architecture.layer_embedding.table, "per_layer_token_embd"),
        names.linear(architecture.layer_embedding.projection, "per_layer_model_proj"),
        names.norm(architecture.layer_embedding.norm, "per_layer_proj_norm"),
    )
    return replace(
        architecture,
        embedding=embedding,
        layer_embedding=tables,
        layers=[_Names(f"blk.{i}.", present).layer(layer) for i, layer in enumerate(architecture.layers)],
        norm=names.norm(architecture.norm, "output_norm"),
        head=names.linear(architecture.head, "token_embd" if architecture.tied else "output"),
        spare=["rope_f"]
        + [f"blk.{i}." for i in range(len(architecture.layers), blocks)]  # they guess further tokens
        + [f"blk.{i}.attn_{part}" for i, layer in enumerate(architecture.layers) for part in "kv" if _shares(layer)],
    )


def _shares(layer: Layer) -> bool:
    return isinstance(layer.mixer, SelfAttention) and layer.mixer.shares is not None


class _Names:
    def __init__(self, prefix: str, present: Collection[str]) -> None:
        self.prefix, self.present = prefix, present
        self.mlp_norm = (
            "post_attention_norm" if self.has("post_attention_norm") and not self.has("ffn_norm") else "ffn_norm"
        )

    def has(self, name: str, suffix: str = "weight") -> bool:
        return f"{self.prefix}{name}.{suffix}" in self.present

    def weight(self, like: Weight, name: str) -> Weight:
        return Weight.of(self.prefix + name, *like.shape)

    def norm(self, norm: Norm, name: str, suffix: str = "weight") -> Norm:
        """The file's weights include any offset."""
        return Norm(self.weight(norm.weight, f"{name}.{suffix}"), scale=norm.scale)

    def maybe(self, norm: Norm | None, name: str) -> Norm | None:
        return norm and self.norm(norm, name)

    def linear(self, like: Linear, name: str, outputs: int = 0, stacked: tuple[int, ...] = ()) -> Linear:
        """No metadata tells of biases, so the file's count as well as the family's."""
        shape = *stacked, outputs or like.weight.shape[0]
        weight = Weight.of(f"{self.prefix}{name}.weight", *shape, like.weight.shape[1])
        bias = Weight.of(f"{self.prefix}{name}.bias", *shape) if like.bias or self.has(name, "bias") else None
        return replace(like, weight=weight, bias=bias)

    def layer(self, layer: Layer) -> Layer:
        mixer, own_norm = layer.mixer, bool(layer.dense and not layer.dense.gate)
        own_input = layer.input and LayerInput(
            self.linear(layer.input.gate, "inp_gate"),
            self.linear(layer.input.output, "proj"),
            self.norm(layer.input.post_norm, "post_norm"),
        )
        return Layer(
            mixer=self.attention(mixer) if isinstance(mixer, SelfAttention) else self.delta_net(mixer),
            dense=layer.dense and self.dense(layer.dense),
            mixture=layer.mixture and self.mixture(layer.mixture, own_norm=own_norm),
            post_norm=self.maybe(layer.post_norm, "post_ffw_norm"),
            input=own_input,
            scale=layer.scale and self.weight(layer.scale, "layer_output_scale.weight"),
        )

    def attention(self, plain: SelfAttention) -> SelfAttention:
        queries = plain.heads * plain.head_dim * (2 if plain.gated else 1)
        keys, like = plain.kv_heads * plain.head_dim, plain.qkv[0]
        if self.has("attn_qkv"):
            qkv = [self.linear(like, "attn_qkv", queries + 2 * keys)]
        else:  # Gemma 4, which normalizes its values, may make them with the weights of the keys
            values = "attn_k" if plain.normalizes_values and not self.has("attn_v") else "attn_v"
            qkv = [self.linear(like, *part) for part in (("attn_q", queries), ("attn_k", keys), (values, keys))]
        if plain.gated:
            parts = qkv if qkv[1:] else qkv[0].by_head(queries, keys, keys)
            qkv = plain.with_gates(*parts).qkv
        return replace(
            plain,
            norm=self.norm(plain.norm, "attn_norm"),
            qkv=qkv if plain.shares is None else [qkv[0][:queries]],
            output=self.linear(plain.output, "attn_output"),
            query_norm=self.maybe(plain.query_norm, "attn_q_norm"),
            key_norm=self.maybe(plain.key_norm, "attn_k_norm"),
            sinks=plain.sinks and self.weight(plain.sinks, "attn_sinks.weight"),
            post_norm=self.maybe(plain.post_norm, "post_attention_norm"),
        )

    def delta_net(self, plain: DeltaNet) -> DeltaNet:
        """Qwen3-Next's files keep the order of its value heads, and in ssm_in and ssm_ba that of its rows."""
        keys, values, heads = plain.key_heads * plain.key_dim, plain.value_heads * plain.value_dim, plain.value_heads

        def inputs(merged: str, by_head: str, apart: dict[str, list[int]]) -> list[Linear]:
            like, sizes = plain.inputs[0], [size for each in apart.values() for size in each]
            if self.has(merged):
                return [self.linear(like, merged, sum(sizes))]
            if self.has(by_head):
                return self.linear(like, by_head, sum(sizes)).by_head(*(size // plain.key_heads for size in sizes))
            return [self.linear(like, name, sum(each)) for name, each in apart.items()]

        return replace(
            plain,
            norm=self.norm(plain.norm, "attn_norm"),
            inputs=inputs("attn_qkv_gate", "ssm_in", {"attn_qkv": [keys, keys, values], "attn_gate": [values]})
            + inputs("ssm_beta_alpha", "ssm_ba", {"ssm_beta": [heads], "ssm_alpha": [heads]}),
            convolution=self.weight(plain.convolution, "ssm_conv1d.weight"),
            rates=self.weight(plain.rates, "ssm_a"),
            logarithmic=False,
            step_bias=self.weight(plain.step_bias, "ssm_dt.bias"),
            output_norm=self.norm(plain.output_norm, "ssm_norm"),
            output=self.linear(plain.output, "ssm_out"),
            tiled=not self.has("ssm_ba"),
        )

    def dense(self, plain: Dense) -> Dense:
        norm = self.norm(plain.norm, self.mlp_norm)
        if plain.gate:
            parts = (self.linear(like, f"ffn_{part}_shexp") for part, like in asdict(plain.mlp).items())
            return Dense(norm, Mlp(*parts), gate=self.linear(plain.gate, "ffn_gate_inp_shexp"))
        mlp = self.mlp(plain.mlp, "ffn_up" if not self.has("ffn_gate") else None)
        return Dense(norm, mlp, self.maybe(plain.post_norm, "post_ffw_norm_1"))

    def mlp(self, like: Mlp, fused: str | None, expert: int = 0, stacked: tuple[int, ...] = ()) -> Mlp:
        """`fused` names a tensor that holds the gate and then the up."""

        def part(linear: Linear, name: str, outputs: int = 0) -> Linear:
            if not stacked:
                return self.linear(linear, name, outputs)
            return self.linear(linear, f"{name}_exps", outputs, stacked)[expert]

        size, down = like.gate.weight.shape[0], part(like.down, "ffn_down")
        if not fused:
            return Mlp(part(like.gate, "ffn_gate"), part(like.up, "ffn_up"), down)
        both = part(like.gate, fused, 2 * size)
        return Mlp(both[:size], both[size:], down)

    def mixture(self, plain: Mixture, *, own_norm: bool) -> Mixture:
        norm = self.norm(plain.norm, "pre_ffw_norm_2" if own_norm else self.mlp_norm)
        fused = "ffn_gate_up" if self.has("ffn_gate_up_exps") else None
        one_norm = plain.router_norm == plain.norm
        return replace(
            plain,
            norm=norm,
            router_norm=norm if one_norm else self.norm(plain.router_norm, "ffn_gate_inp", "scale"),
            router=self.linear(plain.router, "ffn_gate_inp"),
            experts=[self.mlp(like, fused, i, (len(plain.experts),)) for i, like in enumerate(plain.experts)],
            expert_scales=plain.expert_scales and self.weight(plain.expert_scales, "ffn_down_exps.scale"),
            post_norm=self.maybe(plain.post_norm, "post_ffw_norm_2"),
        )
