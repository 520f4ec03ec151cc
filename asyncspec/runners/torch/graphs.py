"""CUDA graphs of the forward pass, one for each bucket of token counts.

A bucket's spans are ragged and may be empty, so one graph serves every mix of decodes, drafts and short prefills.
"""

from collections.abc import Callable

import torch
from msgspec import Struct
from torch import Tensor

from asyncspec.runners.torch.attention import Backend
from asyncspec.runners.torch.batch import Batch
from asyncspec.runners.torch.flashinfer import Bucket

_TOKEN_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)

# (backend, Batch.inputs, token count) -> logits
Forward = Callable[[Backend, Tensor, int], Tensor]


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
    inputs: Tensor
    replay: Callable[[], None]


class Graphs:
    def __init__(self, forward: Forward, backends: dict[Bucket, Backend], logits: Tensor, scratch: int) -> None:
        """`logits` has a row for each token of the largest bucket. Padding writes to page `scratch`."""
        self._logits = logits
        self._scratch = scratch
        recorder = GraphRecorder()
        largest_first = sorted(backends, key=lambda bucket: -bucket.tokens)  # so that the others reuse its memory
        self._graphs = [self._capture(recorder, forward, bucket, backends[bucket]) for bucket in largest_first][::-1]

    def run(self, batch: Batch) -> Tensor | None:
        """The logits, good until the next run, or None if no bucket holds the batch."""
        for graph in self._graphs:
            spare = graph.bucket.tokens - len(batch.tokens)
            if spare >= 0 and len(batch.spans) + (spare > 0) <= graph.bucket.spans:
                padded = batch.padded(graph.bucket.tokens, graph.bucket.spans, self._scratch)
                graph.inputs.copy_(padded.inputs(graph.inputs.device))
                graph.backend.plan(padded.spans)
                graph.replay()
                return self._logits[: len(batch.scored)]
        return None

    def _capture(self, recorder: GraphRecorder, forward: Forward, bucket: Bucket, backend: Backend) -> _Graph:
        padding = Batch.of([]).padded(bucket.tokens, bucket.spans, self._scratch)
        inputs = padding.inputs(self._logits.device)
        backend.plan(padding.spans)
        logits = self._logits[: bucket.tokens]
        replay = recorder.record(lambda: logits.copy_(forward(backend, inputs, bucket.tokens)))
        return _Graph(bucket, backend, inputs, replay)
