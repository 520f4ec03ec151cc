"""Tries each of FlashInfer's kernels against plain torch at start. On first use, that compiles them for minutes."""

import logging
from collections.abc import Iterator
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from asyncspec.runners.torch.attention import Backend, Layer, Pages
from asyncspec.runners.torch.batch import SHORT_SPAN, Spans, ints
from asyncspec.runners.torch.flashinfer.attention import FlashInferBackend, find_ninja
from asyncspec.runners.torch.flashinfer.operators import FLASHINFER
from asyncspec.runners.torch.fused.decoder import Attention, Decoder, Gated
from asyncspec.runners.torch.operators import PLAIN, Operators
from asyncspec.runners.torch.sdpa import SdpaBackend
from asyncspec.runners.torch.tables import Changes, Table
from asyncspec.runners.torch.trials import Random, find_fault
from asyncspec.types.errors import UnsupportedError
from asyncspec.types.plan import PAGE_SIZE, pages_for

logger = logging.getLogger(__name__)

_HEAD_SIZES = (64, 128, 192, 256)
# Each is a start and a length. They reach every kernel that a step could choose, so that none is compiled later.
_EAGER_SPANS = [(300, 1), (14, 4), (3, SHORT_SPAN + 1)]
_GRAPH_SPANS = [(300, 1), (14, 3), (1, 0), (1, 0)]
_TOKENS = 5


def proven_attention(layers: list[Layer], dtype: torch.dtype, device: torch.device) -> FlashInferBackend:
    """Raises UnsupportedError, with a clause that says why, if FlashInfer cannot serve these layers."""
    if dtype not in (torch.float16, torch.bfloat16):
        raise UnsupportedError("FlashInfer takes only float16 and bfloat16")
    for layer in layers:
        if layer.key_size not in _HEAD_SIZES or layer.value_size != layer.key_size:
            sizes = f"keys of size {layer.key_size} and values of size {layer.value_size}"
            raise UnsupportedError(f"FlashInfer lacks heads with {sizes}")
        if layer.sinks:
            raise UnsupportedError("FlashInfer's kernel lacks attention sinks")
    find_ninja()

    def found(kernels: str, random: Random) -> Iterator[Tensor]:
        backend = FlashInferBackend(layers, dtype, device, kernels)
        yield from _attend(backend, _EAGER_SPANS, layers, random)
        page_lists = torch.zeros(sum(pages_for(sum(span)) for span in _GRAPH_SPANS), dtype=torch.int32, device=device)
        for split_keys in True, False:
            yield from _attend(
                backend.for_graph(len(_GRAPH_SPANS), page_lists, split_keys), _GRAPH_SPANS, layers, random
            )

    def expected(random: Random) -> Iterator[Tensor]:
        for extents in _EAGER_SPANS, _GRAPH_SPANS, _GRAPH_SPANS:
            yield from _attend(SdpaBackend(layers, dtype, device), extents, layers, random)

    def fault(kernels: str) -> str | None:
        return find_fault(partial(found, kernels), expected, dtype, device)

    if (reason := fault("auto")) is None:
        return FlashInferBackend(layers, dtype, device)
    if fault("fa2"):
        raise UnsupportedError(f"FlashInfer {reason}")
    logger.warning("Attention uses FlashInfer's FA2 kernels alone, because its own choice %s.", reason)
    return FlashInferBackend(layers, dtype, device, "fa2")


def proven_operators(decoder: Decoder) -> Operators:
    """FlashInfer's, but for any that fails on this decoder's shapes."""
    weight, operators = decoder.final_norm.weight, PLAIN
    for name, exercise in _EXERCISES.items():
        found, expected = (partial(exercise, each, decoder) for each in (FLASHINFER, PLAIN))
        if reason := find_fault(found, expected, weight.dtype, weight.device):
            logger.warning("The operator %s runs in plain torch, because FlashInfer's %s.", name, reason)
        else:
            operators = replace(operators, **{name: getattr(FLASHINFER, name)})
    return operators


def _attend(backend: Backend, extents: list[tuple[int, int]], layers: list[Layer], random: Random) -> Iterator[Tensor]:
    starts, lengths = map(ints, zip(*extents, strict=True))
    spans = Spans(ints(range(len(extents))), starts, lengths, Table(random(0).device))
    count = int(spans.page_counts.sum())
    spans.pages.apply(Changes(spans.seats, 0 * starts, spans.page_counts, ints(reversed(range(count)))))
    backend.plan(spans)
    for layer in dict.fromkeys(layers):
        pages = Pages(*random(2, count, PAGE_SIZE, layer.kv_heads, layer.key_size))
        query = _heads(layer, int(lengths.sum()), random)[0]
        query /= layer.scale * layer.key_size**0.5  # scores of about 1, which half precision holds well
        yield backend.attend(layer, query, pages, None)


def _norm(operators: Operators, decoder: Decoder, random: Random) -> Iterator[Tensor]:
    yield operators.norm(random(_TOKENS, len(decoder.final_norm.weight)), decoder.final_norm)
    for attention in _attentions(decoder):
        if attention.query_norm:
            yield operators.norm(_heads(attention.layer, _TOKENS, random)[0], attention.query_norm)


def _add_norm(operators: Operators, decoder: Decoder, random: Random) -> Iterator[Tensor]:
    inputs, residual = random(2, _TOKENS, len(decoder.final_norm.weight))
    yield operators.add_norm(inputs, residual, decoder.final_norm)
    yield residual


def _activation(operators: Operators, decoder: Decoder, random: Random) -> Iterator[Tensor]:
    for name in sorted({branch.part.activation for branch in decoder.branches if isinstance(branch.part, Gated)}):
        yield operators.activation(random(_TOKENS, 1024), name)


def _rope(operators: Operators, decoder: Decoder, random: Random) -> Iterator[Tensor]:
    for attention in _attentions(decoder):
        if attention.rope:
            query, key, _ = _heads(attention.layer, _TOKENS, random)
            cos, sin = random(2, _TOKENS, len(attention.rope.frequencies)).float()
            operators.rope(cos, sin, query.dtype)(query, key)
            yield from (query, key)


def _cache_write(operators: Operators, decoder: Decoder, random: Random) -> Iterator[Tensor]:
    for attention in _attentions(decoder):
        _, key, value = _heads(attention.layer, _TOKENS, random)
        pages = Pages(*random(2, 3, PAGE_SIZE, *key.shape[1:]))
        operators.cache_write(torch.tensor([47, 0, 15, 16, 33], device=key.device), 3)(key, value, pages)
        yield from (pages.keys, pages.values)


_EXERCISES = {
    "norm": _norm,
    "add_norm": _add_norm,
    "activation": _activation,
    "rope": _rope,
    "cache_write": _cache_write,
}


def _attentions(decoder: Decoder) -> list[Attention]:
    return [branch.part for branch in decoder.branches if isinstance(branch.part, Attention)]


def _heads(layer: Layer, tokens: int, random: Random) -> tuple[Tensor, ...]:
    """Queries, keys and values, with the strides that one projection gives them."""
    counts = [layer.heads, layer.kv_heads, layer.kv_heads]
    return random(tokens, sum(counts), layer.key_size).split_with_sizes(counts, 1)
