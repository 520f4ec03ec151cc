"""Paged attention on FlashInfer's prefill wrapper, which takes any ragged batch.

FlashInfer chooses one kernel and one tile of queries for all the spans of a plan. On Hopper, a single span of more than
64 queries moves them all to FA3, where each head of a decode takes a whole tile of 128. So short and long spans are
planned apart. Under a graph the choice is made once, for the longest span that the wrapper could hold if every span had
a token. A wrapper with as many spans as tokens therefore gets the kernel and tile of a decode. Spans may still be long
or empty; a long one takes several tiles.
"""

import functools
import os
import shutil
import sysconfig
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from asyncspec.runners.torch.attention import Layer, Pages
from asyncspec.runners.torch.batch import SHORT_SPAN, Spans
from asyncspec.runners.torch.tables import pinned
from asyncspec.types.plan import PAGE_SIZE

# Pairs of a token and a head. This many fill 512 of the smallest tiles, which keep every processor of any GPU busy.
# FlashInfer then splits no sequence's keys, but under a graph it would still write partial results and merge them.
_UNSPLIT_QUERIES = 2**13
_DECODE_TILE = 64  # pairs of a token and a head, at most; it is 16 on Ampere and later, if no more heads share keys
_MIN_WORKSPACE_BYTES = 128 * 2**20
_GRAPH_SCHEDULE_BYTES = 2**20  # FlashInfer's default of 8 MiB, and twice that pinned, is too much for every bucket


@functools.cache
def library() -> Any:
    # With nvidia-cutlass-dsl installed, the norms would otherwise use kernels that our tests do not compile.
    os.environ.setdefault("FLASHINFER_USE_CUDA_NORM", "1")
    import flashinfer

    return flashinfer


def find_ninja() -> None:
    """FlashInfer runs it by name, and our environment may not have been activated."""
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


class FlashInferBackend:
    """For steps outside graphs. It works best if the short spans come first."""

    def __init__(self, layers: list[Layer], dtype: torch.dtype, device: torch.device, kernels: str = "auto") -> None:
        """`kernels` is what FlashInfer calls a backend."""
        self._dtype, self._kernels, self._layers = dtype, kernels, set(layers)
        self._workspace = torch.zeros(max(map(_workspace_bytes, layers)), dtype=torch.uint8, device=device)
        self._short, self._long = ({layer: self._wrapper() for layer in self._layers} for _ in range(2))
        self._parts: list[tuple[dict[Layer, Any], slice]] = []

    def plan(self, spans: Spans) -> None:
        count = int(np.append(spans.lengths > SHORT_SPAN, True).argmax())
        tokens = int(spans.lengths[:count].sum())
        self._parts = []
        for wrappers, part, rows in [
            (self._short, spans[:count], slice(tokens)),
            (self._long, spans[count:], slice(tokens, None)),
        ]:
            if len(part.seats):
                _plan(wrappers, part, self._dtype, split_keys=True)
                self._parts.append((wrappers, rows))

    def attend(self, layer: Layer, query: Tensor, pages: Pages, sinks: Tensor | None) -> Tensor:
        output = query.new_empty(query.shape)  # FlashInfer would fill its own with zeros first
        for wrappers, rows in self._parts:
            wrappers[layer].run(query[rows], (pages.keys, pages.values), out=output[rows])
        return output

    def for_graph(self, tokens: int, page_lists: Tensor, split_keys: bool | None = None) -> "GraphBackend":
        """`page_lists` is int32 room for the pages of all spans. Graphs may share it, since they run one at a time."""
        if split_keys is None:
            split_keys = tokens * max(layer.heads for layer in self._layers) < _UNSPLIT_QUERIES
        wrappers = {}
        for layer in self._layers:
            wrapper = wrappers[layer] = self._wrapper(
                use_cuda_graph=True,
                qo_indptr_buf=page_lists.new_zeros(tokens + 1),
                paged_kv_indptr_buf=page_lists.new_zeros(tokens + 1),
                paged_kv_indices_buf=page_lists,
                paged_kv_last_page_len_buf=page_lists.new_zeros(tokens),
            )
            wrapper.reset_workspace_buffer(self._workspace, self._workspace.new_zeros(_GRAPH_SCHEDULE_BYTES))
        return GraphBackend(wrappers, self._dtype, split_keys)

    def _wrapper(self, **options: Any) -> Any:
        return library().BatchPrefillWithPagedKVCacheWrapper(self._workspace, "NHD", backend=self._kernels, **options)


class GraphBackend(Struct, frozen=True):
    """Its metadata stays at fixed addresses, so that a captured graph follows each new plan.

    Every plan has the same number of spans and of tokens. The first decides the kernel, so it must have no long span.
    """

    wrappers: dict[Layer, Any]
    dtype: torch.dtype
    split_keys: bool

    def plan(self, spans: Spans) -> None:
        _plan(self.wrappers, spans, self.dtype, split_keys=self.split_keys)

    def attend(self, layer: Layer, query: Tensor, pages: Pages, sinks: Tensor | None) -> Tensor:
        output: Tensor = self.wrappers[layer].run(query, (pages.keys, pages.values), out=query.new_empty(query.shape))
        return output


def _plan(wrappers: dict[Layer, Any], spans: Spans, dtype: torch.dtype, *, split_keys: bool) -> None:
    """Waits for nothing that the previous step has queued.

    FlashInfer reads the bounds and lengths on the host and then uploads them, which could wait if they were not pinned.
    It leaves the pages on the device. Its own schedule alternates between two pinned buffers, each guarded by an event.
    """
    page_counts, ends = spans.page_counts, spans.starts + spans.lengths
    table = np.zeros((4, len(ends) + 1), np.int32)
    table[:, 1:] = spans.lengths.cumsum(), page_counts.cumsum(), (ends - 1) % PAGE_SIZE + 1, ends
    query_bounds, page_bounds, last_page_lengths, lengths = pinned(table, np.int32, spans.pages.device.device)
    pages = spans.pages.gather(spans.seats, page_counts)
    for layer, wrapper in wrappers.items():
        wrapper.plan(
            qo_indptr=query_bounds,
            paged_kv_indptr=page_bounds,
            paged_kv_indices=pages,
            paged_kv_last_page_len=last_page_lengths[1:],
            seq_lens=lengths[1:],
            num_qo_heads=layer.heads,
            num_kv_heads=layer.kv_heads,
            head_dim_qk=layer.key_size,
            page_size=PAGE_SIZE,
            causal=True,
            sm_scale=layer.scale,
            window_left=-1 if layer.window is None else layer.window - 1,
            logits_soft_cap=layer.softcap,
            q_data_type=dtype,
            disable_split_kv=not split_keys,
        )


def _workspace_bytes(layer: Layer) -> int:
    """A graph that splits keys reserves float32 partial results for its queries, and for a tile more in each span."""
    rows = _UNSPLIT_QUERIES + _UNSPLIT_QUERIES // layer.heads * _DECODE_TILE * layer.kv_heads
    return max(_MIN_WORKSPACE_BYTES, rows * (layer.value_size + 1) * 4)
