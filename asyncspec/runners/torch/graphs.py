"""CUDA graphs of the forward pass up to the head, one for each bucket of token counts.

A bucket has a span for each of its tokens. Spans are ragged and may be empty, so one graph serves every mix of
decodes, drafts and short prefills.
"""

from collections.abc import Callable

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from asyncspec.runners.torch.attention import Backend
from asyncspec.runners.torch.batch import SHORT_SPAN, Spans, ints
from asyncspec.runners.torch.forward import Inputs
from asyncspec.runners.torch.recurrent.padded import PaddedMix
from asyncspec.runners.torch.recurrent.states import States
from asyncspec.runners.torch.recurrent.uses import Uses
from asyncspec.runners.torch.tables import Table, pinned

# Padding is free while reading the weights bounds a step. Beyond about 128 tokens it is not, so it stays under 25%.
_TOKEN_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, 512, 64), *range(512, 2049, 128))
_PREFILL_TOKENS = 512  # a larger step keeps the device busy for longer than the host takes to launch it
# A graph attends with the tile of a decode, which reads the keys again for every few queries. Long spans with more
# pairs of a query and a key than this lose more by that than the graph saves.
_LONG_PAIRS = 2**18


def buckets_for(max_tokens: int, max_runs: int) -> list[int]:
    """Token counts, smallest first, up to one that holds a decode of every run."""
    largest = next((count for count in _TOKEN_COUNTS if count >= max(_PREFILL_TOKENS, max_runs)), _TOKEN_COUNTS[-1])
    return sorted({min(count, largest, max_tokens) for count in _TOKEN_COUNTS})


class GraphRecorder:
    """Captures graphs into one memory pool. That is safe: each one's output is used before the next one runs."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Returns the replay and its output. Raises RuntimeError, before capturing, if the work waits for the GPU."""
        work()  # libraries set themselves up on first use, which a capture must not see
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        # By default a CUDA call from any thread, such as NCCL's watchdog or another engine's, would spoil the capture.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            output = work()
        return graph.replay, output


class _Graph(Struct, frozen=True):
    backend: Backend
    recurrent: PaddedMix | None
    inputs: Tensor  # [3, tokens]: tokens, positions and slots
    replay: Callable[[], None]
    hidden: Tensor


class Graphs:
    def __init__(
        self,
        hidden: Callable[[Inputs], Tensor],
        backends: dict[int, Backend],
        pages: Table,
        spare: int,
        states: States | None,
    ) -> None:
        """`backends` has one for each bucket. Padding writes to the first page of seat `spare`."""
        self._pages, self._spare, self._states = pages, spare, states
        recorder = GraphRecorder()
        largest_first = sorted(backends, reverse=True)  # so that the others reuse its memory
        self._graphs = [self._capture(recorder, hidden, size, backends[size]) for size in largest_first][::-1]

    def run(self, spans: Spans, tokens: Tensor, uses: Uses | None) -> Tensor | None:
        """The head's input, good until the next run, or None if the batch is not one for a graph."""
        rows = uses.ends - uses.since if uses else spans.lengths  # recurrent layers go over the logged ones too
        if self._states and rows.max() > self._states.store.log_rows:
            return None
        needed = rows.sum()
        graph = next((graph for graph in self._graphs if len(graph.hidden) >= needed), None)
        pairs = spans.lengths * (spans.starts + spans.lengths)
        if graph is None or pairs[spans.lengths > SHORT_SPAN].sum() > _LONG_PAIRS:
            return None
        self._load(graph.backend, graph.inputs, spans)
        graph.inputs[0, : len(tokens)] = tokens
        if graph.recurrent and uses:
            graph.recurrent.load(uses)
        graph.replay()
        if self._states and uses:
            self._states.settle(uses)
        return graph.hidden

    def _load(self, backend: Backend, inputs: Tensor, spans: Spans) -> None:
        """Pads to exactly the bucket's size. Each padding token is a span of its own; any other spans are empty."""
        size, runs = inputs.shape[1], len(spans.seats)
        padding = slice(runs, runs + size - int(spans.lengths.sum()))
        seats, starts, lengths = np.array([[self._spare], [1], [0]]).repeat(size, 1)
        seats[:runs], starts[:runs], lengths[:runs] = spans.seats, spans.starts, spans.lengths
        starts[padding], lengths[padding] = 0, 1
        padded = Spans(seats, starts, lengths, self._pages)
        inputs.copy_(pinned([np.zeros(size, np.int64), *padded.locate()], np.int64, inputs.device), non_blocking=True)
        backend.plan(padded)

    def _capture(
        self, recorder: GraphRecorder, hidden: Callable[[Inputs], Tensor], size: int, backend: Backend
    ) -> _Graph:
        inputs, none = self._pages.device.new_zeros((3, size), dtype=torch.int64), ints([])
        self._load(backend, inputs, Spans(none, none, none, self._pages))
        recurrent = PaddedMix(self._states, size) if self._states else None
        mix = recurrent.mix if recurrent else None
        return _Graph(backend, recurrent, inputs, *recorder.record(lambda: hidden(Inputs(backend, mix, *inputs))))
