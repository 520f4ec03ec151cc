"""The process of a rank other than 0. It holds a share of the model, and sleeps on its channel between commands."""

import os
import shutil
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from msgspec import Struct

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners.torch import sharding
from asyncspec.runners.torch.batch import Batch
from asyncspec.runners.torch.runner import TorchRunner
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError


class Load(Struct, frozen=True):
    """The first command. Its two replies are None, before the rank joins, and then the names of its kernels."""

    checkpoint: Checkpoint
    config: EngineConfig
    vocab_size: int
    device: str
    rendezvous: str

    def start(self, rank: int) -> TorchRunner:
        size = self.config.tensor_parallel_size
        sharding.join(self.rendezvous, rank, size, self.device)
        return TorchRunner(self.checkpoint, self.config, self.vocab_size, self.device, size)


class MeasureCache(Struct, frozen=True):
    """The reply is the bytes that this rank has for pages and states."""


class Allocate(Struct, frozen=True):
    """The reply is None, once the pages and states are allocated."""

    pages: int
    live_states: int
    saved_states: int


Command = Load | MeasureCache | Allocate | Batch  # a batch has no reply


def serve() -> None:
    """Any error ends the process, because the ranks may then be waiting in different collectives."""
    rank, descriptor = map(int, sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals every rank, but rank 0 must drain first
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    channel = Connection(descriptor)
    try:
        load: Load = channel.recv()
        threading.Thread(target=_exit_with_parent, args=[Path(load.rendezvous).parent]).start()
        channel.send(None)
        _run_commands(channel, load.start(rank))
    except (EOFError, ConnectionError):  # rank 0 has gone, so `_exit_with_parent` is under way
        return
    except StartupError as error:
        print(f"Rank {rank}: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    os._exit(1)


def _run_commands(channel: Connection, runner: TorchRunner) -> None:
    channel.send(runner.kernels)
    while True:
        match channel.recv():
            case Batch() as batch:
                runner.compute(batch)
            case MeasureCache():
                channel.send(runner.cache_bytes())
            case Allocate(pages, live_states, saved_states):
                runner.allocate(pages, 0, live_states, saved_states)
                channel.send(None)


def _exit_with_parent(folder: Path) -> None:
    """Standard input closes when rank 0 exits. This runs on a thread, since the main one may be in a collective."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
