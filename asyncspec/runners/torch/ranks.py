"""The Runner of a sharded model. This process is rank 0: it sends each batch to the others, and it alone samples.

The ranks stay in step because they run the same batches in the same order. A bad plan is refused before any of them
sees it, and sampling needs no collective. Any other failure may leave a rank inside one, so it ends them all.
"""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Pipe
from typing import Any

import torch
from msgspec.structs import replace

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners.torch import sharding, worker
from asyncspec.runners.torch.runner import TorchRunner
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import EngineError, StartupError
from asyncspec.types.mask import Mask
from asyncspec.types.plan import Picks, Plan

logger = logging.getLogger(__name__)

_PROGRAM = f"from {worker.__name__} import serve; serve()"  # multiprocessing would run the user's script again


class _Worker:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.channel, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(rank), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
                start_new_session=True,  # Ctrl-C is for rank 0
            )

    def close(self) -> None:
        with self.channel, self.process:  # closes both pipes, and waits
            self.process.kill()


class ShardedRunner:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, vocab_size: int, device: str) -> None:
        size = config.tensor_parallel_size
        if device == "cuda" and (gpus := torch.cuda.device_count()) < size:
            raise StartupError(f"tensor_parallel_size is {size}, which needs as many GPUs, but torch finds {gpus}.")
        if torch.distributed.is_initialized():
            raise StartupError("A process can hold one sharded model, and this one already uses torch.distributed.")

        self._device = device
        self._stopped: str | None = None  # why
        self._stopping = threading.Lock()
        self._folder = tempfile.TemporaryDirectory(prefix="asyncspec-", ignore_cleanup_errors=True)
        self._workers: list[_Worker] = []
        self._watchers: list[threading.Thread] = []
        self._own: TorchRunner | None = None
        try:
            self._load(worker.Load(checkpoint, config, vocab_size, device, f"{self._folder.name}/rendezvous"))
        except BaseException:
            self.close()
            raise
        self.info = replace(self._runner.info, hardware=f"{size} ranks of {self._runner.info.hardware}")

    @property
    def healthy(self) -> bool:
        return self._stopped is None

    def cache_bytes(self) -> int:
        with self._together(worker.Measure(), StartupError):
            least: int = min(self._runner.cache_bytes(), *self._answers())
        return least if self.info.on_gpu else least // (1 + len(self._workers))  # CPU ranks share one memory

    def allocate(self, pages: int) -> None:
        with self._together(worker.Allocate(pages), StartupError):
            self._runner.allocate(pages)
            self._answers()

    def forward(self, plan: Plan) -> None:
        batch = self._runner.lay_out(plan)
        with self._together(batch, EngineError):
            self._runner.start(plan, batch)

    def pick(self, masks: Sequence[Sequence[Mask | None]]) -> list[Picks]:
        picks = self._runner.pick(masks)
        if self._stopped:  # an aborted NCCL collective returns, with wrong sums
            raise EngineError(self._stopped)
        return picks

    def close(self) -> None:
        self._stop("The runner has been closed.")
        for other in self._workers:
            other.close()
        if self._own:
            self._own.close()
        for watcher in self._watchers:  # NCCL's abort returns only once the CUDA graphs that use it are gone
            watcher.join()
        sharding.leave(self._device)
        self._folder.cleanup()

    @property
    def _runner(self) -> TorchRunner:
        assert self._own
        return self._own

    def _load(self, load: worker.Load) -> None:
        for rank in range(1, load.config.tensor_parallel_size):
            self._workers.append(_Worker(rank))
            self._watchers.append(threading.Thread(target=self._watch, args=[self._workers[-1]], daemon=True))
            self._watchers[-1].start()
        with self._together(load, StartupError):
            self._answers()  # the rendezvous would wait on for a rank that had failed to start
            self._own = load.start(0)
            if (
                len({self._own.attention, *self._answers()}) > 1
            ):  # some would pad their batches for graphs, and some not
                raise StartupError("FlashInfer works on some of the GPUs and not on others.")

    @contextmanager
    def _together(self, order: worker.Order, failure: type[Exception]) -> Iterator[None]:
        """The other ranks carry out the order while the block does rank 0's part."""
        if self._stopped:
            raise failure(self._stopped)
        try:
            for other in self._workers:
                other.channel.send(order)
            yield
        except BaseException as error:
            self._stop(f"The ranks have stopped, after one of them failed ({type(error).__name__}).")
            if isinstance(error, StartupError) or not isinstance(error, Exception):
                raise
            raise failure(self._stopped) from error

    def _answers(self) -> list[Any]:
        return [other.channel.recv() for other in self._workers]

    def _watch(self, other: _Worker) -> None:
        reason = f"Rank {other.rank} has ended, with status {other.process.wait()}."
        if self._stop(reason):
            logger.error(reason)
        # gloo fails a collective whose peer has gone; NCCL has to be told. Rank 1 ends whenever any rank does.
        if self._device == "cuda" and other.rank == 1:
            sharding.leave(self._device)

    def _stop(self, reason: str) -> bool:
        """Ends the other ranks, and returns False if that had been done."""
        with self._stopping:
            if self._stopped:
                return False
            self._stopped = reason
            for other in self._workers:
                other.process.kill()
            return True
