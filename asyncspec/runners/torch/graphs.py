"""CUDA graphs of the forward pass, one for each bucket of token counts.

A bucket's spans are ragged and may be empty, so one graph serves every mix of decodes, drafts and short prefills.
"""

from collections.abc import Callable

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from asyncspec.runners.torch.attention import Backend
from asyncspec.runners.torch.batch import Spans, ints
from asyncspec.runners.torch.flashinfer import Bucket
from asyncspec.runners.torch.tables import Ints, Table, upload

_TOKEN_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)

# (backend, tokens, positions, slots, scored) -> logits
Forward = Callable[[Backend, Tensor, Tensor, Tensor, Tensor], Tensor]


def buckets_for(max_tokens: int, max_runs: int) -> list[Bucket]:
    """Smallest first. A bucket has one span more than `max_runs`, for the padding."""
    counts = sorted({min(count, max_tokens) for count in _TOKEN_COUNTS})
    return [Bucket(count, min(count, max_runs + 1)) for count in counts]


class GraphRecorder:
    """Captures graphs into one memory pool. That is safe: they never run at once, and their outputs lie outside it."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        """Returns the replay. Raises RuntimeError, before any capture, if the work waits for the device."""
        work()  # libraries set themselves up on first use, which a capture must not see
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        # By default a CUDA call from any thread, such as NCCL's watchdog or another engine's, would spoil the capture.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            work()
        return graph.replay


class _Graph(Struct, frozen=True):
    bucket: Bucket
    backend: Backend
    inputs: Tensor  # [4, tokens]: the tensors that `Forward` takes
    replay: Callable[[], None]


class Graphs:
    def __init__(
        self, forward: Forward, backends: dict[Bucket, Backend], logits: Tensor, pages: Table, spare: int
    ) -> None:
        """`logits` has a row for each token of the largest bucket. Padding writes to the pages of seat `spare`."""
        self._logits = logits
        self._pages, self._spare = pages, spare
        recorder = GraphRecorder()
        largest_first = sorted(backends, key=lambda bucket: -bucket.tokens)  # so that the others reuse its memory
        self._graphs = [self._capture(recorder, forward, bucket, backends[bucket]) for bucket in largest_first][::-1]

    def run(self, spans: Spans, tokens: Tensor, scored: Ints) -> Tensor | None:
        """The logits, good until the next run, or None if no bucket holds the batch."""
        for graph in self._graphs:
            spare = graph.bucket.tokens - len(tokens)
            if spare >= 0 and len(spans.seats) + (spare > 0) <= graph.bucket.spans:
                self._load(graph.bucket, graph.backend, graph.inputs, spans, scored)
                graph.inputs[0, : len(tokens)] = tokens
                graph.replay()
                return self._logits[: len(scored)]
        return None

    def _load(self, bucket: Bucket, backend: Backend, inputs: Tensor, spans: Spans, scored: Ints) -> None:
        """Pads to exactly the bucket's size. One added span holds the padding tokens; any others are empty."""
        count, runs = spans.lengths.sum(), len(spans.seats)
        seats, starts, lengths = np.array([[self._spare], [1], [0]]).repeat(bucket.spans, 1)
        seats[:runs], starts[:runs], lengths[:runs] = spans.seats, spans.starts, spans.lengths
        if count < bucket.tokens:
            starts[runs], lengths[runs] = 0, bucket.tokens - count
        padded = Spans(seats, starts, lengths, self._pages)
        host = np.zeros(inputs.shape, np.int64)
        positions, host[2] = padded.locate()
        host[1, :count], host[3, : len(scored)] = positions[:count], scored
        inputs.copy_(upload(host, np.int64, inputs.device))
        backend.plan(padded)

    def _capture(self, recorder: GraphRecorder, forward: Forward, bucket: Bucket, backend: Backend) -> _Graph:
        inputs, none = self._logits.new_zeros((4, bucket.tokens), dtype=torch.int64), ints([])
        self._load(bucket, backend, inputs, Spans(none, none, none, self._pages), none)
        logits = self._logits[: bucket.tokens]
        replay = recorder.record(lambda: logits.copy_(forward(backend, *inputs)))
        return _Graph(bucket, backend, inputs, replay)
