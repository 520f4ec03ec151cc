"""Paged attention in plain torch: group spans of similar size, gather their pages, and attend once for each group."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import astuple
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from asyncspec.runners.torch.attention import Layer, Pages
from asyncspec.runners.torch.batch import Spans
from asyncspec.runners.torch.tables import Table, upload
from asyncspec.types.plan import PAGE_SIZE, pages_for

# These two bound the memory of the gathered pages and of the scores.
_PIECE_QUERIES = 128
_GROUP_PAIRS = 2**16  # query-key pairs in one group


class _Piece(Struct, frozen=True):
    """Part of a span, with at most `_PIECE_QUERIES` queries."""

    first: int  # the index of its first query in the batch
    seat: int
    start: int
    length: int
    skipped: int  # the positions on pages that lie before its window

    @property
    def pages(self) -> int:
        return pages_for(self.start + self.length - self.skipped)


class _Group(Struct, frozen=True):
    """Pieces padded to one shape, by repeating their last query and their last key."""

    queries: Tensor  # [pieces * length], indices in the batch
    slots: Tensor  # [pieces * width]; all written, since a stale NaN times a weight of 0 is still NaN
    bias: Tensor  # [pieces, 1, length * heads per kv head, width]: 0 or -inf


class SdpaBackend:
    def __init__(self, layers: list[Layer], dtype: torch.dtype, device: torch.device) -> None:
        self._kinds = set(layers)
        self._dtype = dtype
        self._device = device
        self._plans: dict[Layer, tuple[list[_Group], Tensor]] = {}

    def plan(self, spans: Spans) -> None:
        self._plans = {layer: self._plan_layer(layer, spans) for layer in self._kinds}

    def attend(self, layer: Layer, query: Tensor, pages: Pages, sinks: Tensor | None) -> Tensor:
        groups, order = self._plans[layer]
        with _without_cudnn():
            outputs = [_attend_group(layer, group, query, pages, sinks) for group in groups]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, order)

    def _plan_layer(self, layer: Layer, spans: Spans) -> tuple[list[_Group], Tensor]:
        """The groups, and where each query of the batch lands in their joined outputs."""
        groups = []
        order = np.empty(spans.lengths.sum(), np.int64)
        done = 0
        for pieces in _group_by_size(_pieces(spans, layer.window)):
            length = max(piece.length for piece in pieces)
            groups.append(self._group(layer, pieces, length, spans.pages))
            for piece in pieces:
                order[piece.first : piece.first + piece.length] = np.arange(done, done + piece.length)
                done += length
        return groups, upload(order, np.int64, self._device)

    def _group(self, layer: Layer, pieces: list[_Piece], length: int, table: Table) -> _Group:
        """The host sends a few numbers for each piece. The device makes all that grows with the context."""
        numbers = upload([astuple(piece) for piece in pieces], np.int64, self._device)
        first, seat, start, count, skipped = numbers.split_with_sizes([1] * 5, 1)
        steps = torch.arange(length, device=self._device).minimum(count - 1)
        keys = skipped + torch.arange(max(piece.pages for piece in pieces) * PAGE_SIZE, device=self._device)
        written = keys.minimum(start + count - 1)
        slots = table.device[seat, written // PAGE_SIZE].long() * PAGE_SIZE + written % PAGE_SIZE

        own = (start + steps).repeat_interleave(layer.heads // layer.kv_heads, 1)[:, None, :, None]
        keys = keys[:, None, None]
        hidden = keys > own if layer.window is None else (keys > own) | (keys <= own - layer.window)
        bias = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        return _Group((first + steps).flatten(), slots.flatten(), bias)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN's attention plans again for each new shape, and ours change at every step. The switch is the process's."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


def _pieces(spans: Spans, window: int | None) -> Iterator[_Piece]:
    first = 0
    for seat, start, length in zip(spans.seats.tolist(), spans.starts.tolist(), spans.lengths.tolist(), strict=True):
        for offset in range(0, length, _PIECE_QUERIES):
            skipped = max(0, start + offset - window + 1) // PAGE_SIZE * PAGE_SIZE if window else 0
            yield _Piece(first + offset, seat, start + offset, min(_PIECE_QUERIES, length - offset), skipped)
        first += length


def _group_by_size(pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    """Pieces within a factor of two of each other, in queries and in pages."""
    classes = defaultdict(list)
    for piece in pieces:
        classes[piece.length.bit_length(), piece.pages.bit_length()].append(piece)
    for (length_bits, page_bits), members in classes.items():
        size = max(1, _GROUP_PAIRS // (PAGE_SIZE << length_bits - 1 + page_bits - 1))
        yield from (members[at : at + size] for at in range(0, len(members), size))


def _attend_group(layer: Layer, group: _Group, query: Tensor, pages: Pages, sinks: Tensor | None) -> Tensor:
    """The heads that share a kv head become extra queries of it, so that keys and values are never repeated."""
    count, kv_heads, shared = len(group.bias), layer.kv_heads, layer.heads // layer.kv_heads
    query = query.index_select(0, group.queries).view(count, -1, kv_heads, shared, layer.key_size)
    query = query.transpose(1, 2).flatten(2, 3)
    keys, values = (
        half.flatten(0, 1).index_select(0, group.slots).view(count, -1, *half.shape[2:]).transpose(1, 2)
        for half in (pages.keys, pages.values)
    )
    if layer.softcap is None and sinks is None:
        output = scaled_dot_product_attention(query, keys, values, group.bias, scale=layer.scale)
    else:
        output = _weights(layer, query @ keys.mT, group.bias, sinks).to(values.dtype) @ values
    output = output.view(count, kv_heads, -1, shared, layer.value_size)
    return output.transpose(1, 2).reshape(-1, layer.heads, layer.value_size)


def _weights(layer: Layer, scores: Tensor, bias: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax, with the two variations that SDPA lacks. A sink is a head's extra score, with no value."""
    scores = scores.float() * layer.scale
    if layer.softcap is not None:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    scores += bias
    if sinks is None:
        return scores.softmax(-1)
    length = scores.shape[2] * layer.kv_heads // layer.heads
    sink = sinks.float().view(layer.kv_heads, -1, 1).repeat(1, length, 1)
    return torch.exp(scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), sink))
