"""What each of a model's matrices is for."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

from asyncspec.models.architecture import Architecture, DeltaNet, Layer, Linear, Mlp, SelfAttention
from asyncspec.models.weight import Weight

# A control has one output for a whole head or MLP.
Role = Literal[
    "embedding", "head", "query", "key", "value", "output", "gate", "up", "down", "router", "control", "other"
]


class Place(NamedTuple):
    role: Role
    layer: int = 0


def places_of(architecture: Architecture) -> dict[Weight, Place]:
    """An embedding that is the head too counts as the head."""
    places = {architecture.embedding.weight: Place("embedding"), architecture.head.weight: Place("head")}
    if part := architecture.layer_embedding:
        places |= {part.table.weight: Place("embedding"), part.projection.weight: Place("other")}
    for index, layer in enumerate(architecture.layers):
        places |= {linear.weight: Place(role, index) for role, linear in _in_layer(layer)}
    return places


def _in_layer(layer: Layer) -> Iterator[tuple[Role, Linear]]:
    yield from _in_mixer(layer.mixer)
    yield "output", layer.mixer.output
    if layer.dense:
        yield from _in_mlp(layer.dense.mlp)
        if layer.dense.gate:
            yield "control", layer.dense.gate
    if layer.mixture:
        yield "router", layer.mixture.router
        for expert in layer.mixture.experts:
            yield from _in_mlp(expert)
    if layer.input:
        yield "other", layer.input.gate
        yield "other", layer.input.output


def _in_mixer(mixer: SelfAttention | DeltaNet) -> Iterator[tuple[Role, Linear]]:
    """A role may be spread over many parts. A part with several roles has that of its last output."""
    sizes: dict[Role, int]
    if isinstance(mixer, DeltaNet):
        parts, keys, values = mixer.inputs, mixer.key_heads * mixer.key_dim, mixer.value_heads * mixer.value_dim
        sizes = {"query": keys, "key": keys, "value": values, "gate": values, "control": 2 * mixer.value_heads}
    else:
        parts, queries = mixer.qkv, mixer.heads * mixer.head_dim
        keys = mixer.kv_heads * mixer.head_dim if mixer.shares is None else 0
        sizes = {"query": queries, "key": keys, "value": keys, "gate": queries}
    roles, ends = list(sizes), list(accumulate(sizes.values()))
    for part, end in zip(parts, accumulate(part.weight.shape[0] for part in parts), strict=True):
        yield roles[bisect_left(ends, end)], part


def _in_mlp(mlp: Mlp) -> list[tuple[Role, Linear]]:
    return [("gate", mlp.gate), ("up", mlp.up), ("down", mlp.down)]
