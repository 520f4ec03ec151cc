"""The Runner of a sharded model. This process is rank 0: it sends each batch to the others, and it alone samples.

The ranks stay in step because they run the same batches in the same order. A bad plan or a failure in sampling
involves rank 0 alone, so it fails only that step. Any other failure may leave a rank waiting in a collective, so it
stops all ranks.
"""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Pipe
from typing import Any

import torch
from msgspec.structs import replace

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners.torch import sharding
from asyncspec.runners.torch.model import explaining_failure, fetch_model
from asyncspec.runners.torch.runner import TorchRunner
from asyncspec.runners.torch.worker import Allocate, Command, Load, MeasureCache, serve
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import EngineError, StartupError
from asyncspec.types.mask import Mask
from asyncspec.types.plan import Picks, Plan

logger = logging.getLogger(__name__)

# Not through multiprocessing, which would run the user's script again.
_PROGRAM = f"from {serve.__module__} import serve; serve()"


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
                start_new_session=True,  # so that Ctrl-C reaches only rank 0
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
        with explaining_failure(checkpoint):
            fetch_model(checkpoint, config, size)  # before the workers, which show no progress

        self._device = device
        self._stop_reason: str | None = None
        self._stop_lock = threading.Lock()
        self._folder = tempfile.TemporaryDirectory(prefix="asyncspec-", ignore_cleanup_errors=True)
        self._workers: list[_Worker] = []
        self._watchers: list[threading.Thread] = []
        self._local: TorchRunner | None = None
        try:
            self._load(Load(checkpoint, config, vocab_size, device, f"{self._folder.name}/rendezvous"))
        except BaseException:
            self.close()
            raise
        self.info = replace(self._runner.info, hardware=f"{size} ranks of {self._runner.info.hardware}")

    @property
    def healthy(self) -> bool:
        return self._stop_reason is None

    def cache_bytes(self) -> int:
        with self._on_all_ranks(MeasureCache(), StartupError):
            least: int = min(self._runner.cache_bytes(), *self._replies())
        return least if self.info.on_gpu else least // (1 + len(self._workers))  # CPU ranks share one memory

    def allocate(self, pages: int, window_pages: int = 0, live_states: int = 0, saved_states: int = 0) -> None:
        with self._on_all_ranks(Allocate(pages, live_states, saved_states), StartupError):
            self._runner.allocate(pages, 0, live_states, saved_states)
            self._replies()

    def forward(self, plan: Plan) -> None:
        batch = self._runner.make_batch(plan)
        with self._on_all_ranks(batch, EngineError):
            self._runner.start(plan, batch)

    def pick(self, masks: Sequence[Sequence[Mask | None]]) -> Callable[[], list[Picks]]:
        read = self._runner.pick(masks)

        def checked() -> list[Picks]:
            picks = read()
            if self._stop_reason:  # an aborted NCCL collective returns, with wrong sums
                raise EngineError(self._stop_reason)
            return picks

        return checked

    def abort(self, reason: str) -> None:
        self._stop(reason)

    def close(self) -> None:
        self._stop("The runner has been closed.")
        for worker in self._workers:
            worker.close()
        if self._local:
            self._local.close()
        for watcher in self._watchers:  # NCCL's abort returns only once the CUDA graphs that use it are gone
            watcher.join()
        sharding.leave(self._device)
        self._folder.cleanup()

    @property
    def _runner(self) -> TorchRunner:
        assert self._local
        return self._local

    def _load(self, load: Load) -> None:
        for rank in range(1, load.config.tensor_parallel_size):
            self._workers.append(_Worker(rank))
            self._watchers.append(threading.Thread(target=self._watch, args=[self._workers[-1]], daemon=True))
            self._watchers[-1].start()
        with self._on_all_ranks(load, StartupError):
            self._replies()  # fails if a worker did not start, where the rendezvous would hang
            self._local = load.start(0)
            # The kernels decide whether graphs pad a batch, and collectives need the same shapes on every rank.
            if len({self._local.kernels, *self._replies()}) > 1:
                raise StartupError("FlashInfer or fla-core works on some of the GPUs and not on others.")

    @contextmanager
    def _on_all_ranks(self, command: Command, failure: type[Exception]) -> Iterator[None]:
        """Sends the command to the workers. The block does the same work on rank 0."""
        if self._stop_reason:
            raise failure(self._stop_reason)
        try:
            for worker in self._workers:
                worker.channel.send(command)
            yield
        except BaseException as error:
            self._stop(f"The ranks have stopped, after one of them failed ({type(error).__name__}).")
            if isinstance(error, StartupError) or not isinstance(error, Exception):
                raise
            raise failure(self._stop_reason) from error

    def _replies(self) -> list[Any]:
        return [worker.channel.recv() for worker in self._workers]

    def _watch(self, worker: _Worker) -> None:
        reason = f"Rank {worker.rank} has ended, with status {worker.process.wait()}."
        if self._stop(reason):
            logger.error(reason)
        # NCCL, unlike gloo, waits for ever for a dead peer. Every worker ends after a stop, so one watcher aborts it.
        if self._device == "cuda" and worker.rank == 1:
            sharding.leave(self._device)

    def _stop(self, reason: str) -> bool:
        """Kills the workers. Returns False if the ranks had already stopped."""
        with self._stop_lock:
            if self._stop_reason:
                return False
            self._stop_reason = reason
            for worker in self._workers:
                worker.process.kill()
            return True
