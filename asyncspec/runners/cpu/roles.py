"""What each of a model's matrices is for."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from asyncspec.models.architecture import Architecture, Layer, Linear, Mlp
from asyncspec.models.weight import Weight

Role = Literal["embedding", "head", "query", "key", "value", "output", "gate", "up", "down", "router", "other"]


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
    yield from zip(("query", "key", "value"), layer.mixer.qkv, strict=False)
    yield "output", layer.mixer.output
    if layer.dense:
        yield from _in_mlp(layer.dense.mlp)
    if layer.mixture:
        yield "router", layer.mixture.router
        for expert in layer.mixture.experts:
            yield from _in_mlp(expert)
    if layer.input:
        yield "other", layer.input.gate
        yield "other", layer.input.output


def _in_mlp(mlp: Mlp) -> list[tuple[Role, Linear]]:
    return [("gate", mlp.gate), ("up", mlp.up), ("down", mlp.down)]
