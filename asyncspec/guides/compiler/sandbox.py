"""Compiles in short-lived processes, so that a limit really stops the work and nothing holds the server's GIL.

One idle process, the fork server, has the libraries loaded. It forks a child for each socket that it is passed. The
child writes its process id, reads its seconds of CPU time and a BuildInput, writes the result and exits.
"""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import AbstractAsyncContextManager

import msgspec
from msgspec import Struct

from asyncspec.guides.compiler.artifacts import Artifacts, BuildInput, build_artifacts
from asyncspec.guides.compiler.turns import NewestFirst
from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import OverloadedError, RequestError, UnavailableError

logger = logging.getLogger(__name__)

_NICENESS = 5  # running replies come first
_SLOW_SECONDS = 0.25  # a child that runs longer than this gets _SLOW_NICENESS, unless it is on trial
_SLOW_NICENESS = 10  # leaves it a tenth of a core that it shares with a busy thread
_TRIAL_TOKENS = 50_000  # Outlines walks the vocabulary, so its trial is longer by one for every so many tokens
_PID_BYTES = 4
_SECONDS = "d"  # for struct

_Child = tuple[socket.socket, int]  # a connection to it, and its process id


class Limits(Struct, frozen=True):
    constraint_bytes: int = 1 << 20  # as JSON
    cpu_seconds: float = 3
    trial_seconds: float = 0.25  # of CPU time
    wall_seconds: float = 20  # for a turn to compile, and as many again for the CPU
    fork_seconds: float = 10  # after which the fork server counts as hung
    memory_bytes: int = 512 << 20
    concurrent_compiles: int = 4
    concurrent_trials: int = 2
    cached_guides: int = 512
    cached_bytes: int = 128 << 20


class _Result(Struct):
    artifacts: Artifacts | None = None
    refusal: str = ""
    param: str | None = None


class Sandbox:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._slots = asyncio.Semaphore(limits.concurrent_compiles)
        self._trials = NewestFirst(limits.concurrent_trials)
        self._closed = False
        self._start_fork_server()

    async def build_artifacts(self, build_input: BuildInput) -> tuple[Artifacts, int]:
        """The artifacts, and their size in bytes. Cancelling this kills the child.

        While every slot is taken, a constraint first gets a short trial, so that only a costly one waits for those.
        """
        limits, outcome = self._limits, None
        if self._slots.locked():
            tokens = len(build_input.outlines[0]) if build_input.outlines else 0
            trial_seconds = min(limits.trial_seconds * (1 + tokens / _TRIAL_TOKENS), limits.cpu_seconds)
            outcome = await self._attempt(self._trials, build_input, trial_seconds)
        if not (outcome := outcome or await self._attempt(self._slots, build_input, limits.cpu_seconds)):
            cost = f"{limits.cpu_seconds:g} s or {limits.memory_bytes >> 20} MiB"
            raise RequestError(f"The constraint is too complex: compiling it takes more than {cost}.")
        result, size = outcome
        if result.artifacts is None:
            raise RequestError(result.refusal, result.param)
        return result.artifacts, size

    def close(self) -> None:
        self._closed = True
        self._control.close()
        if self._fork_server.poll() is None:
            os.killpg(self._fork_server.pid, signal.SIGKILL)
            self._fork_server.wait()

    def _start_fork_server(self) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        limits = msgspec.json.encode(self._limits).decode()
        # Forking is safe only without threads.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self._fork_server = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import run_fork_server; run_fork_server()", limits],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment,
                process_group=0,  # so that Ctrl-C reaches only the server
            )

    async def _attempt(
        self, turn: AbstractAsyncContextManager[None], build_input: BuildInput, cpu_seconds: float
    ) -> tuple[_Result, int] | None:
        """None if the child met one of its limits, which do not depend on the load."""
        seconds = self._limits.wall_seconds
        late: Exception = OverloadedError(f"The constraint has waited {seconds:g} s for its turn to compile.")
        try:
            async with asyncio.timeout(seconds) as deadline, turn:
                late = UnavailableError(f"The server is too busy to compile the constraint within {seconds:g} s.")
                deadline.reschedule(asyncio.get_running_loop().time() + seconds)
                message = struct.pack(_SECONDS, cpu_seconds) + msgspec.json.encode(build_input)
                reply = await self._exchange(message, seconds if turn is self._trials else _SLOW_SECONDS)
            return msgspec.msgpack.decode(reply, type=_Result), len(reply)
        except TimeoutError:
            raise late from None
        except (ConnectionError, msgspec.DecodeError):
            if self._closed:
                raise UnavailableError("The engine has been shut down.") from None
            return None

    async def _exchange(self, message: bytes, slow_seconds: float) -> bytearray:
        loop = asyncio.get_running_loop()
        if not (child := await self._fork() or await self._fork()):
            raise UnavailableError("The process that compiles constraints has stopped.")
        connection, pid = child
        with connection:
            reply = bytearray()
            demotion = loop.call_later(slow_seconds, _lower_priority, pid)
            try:
                await loop.sock_sendall(connection, message)
                connection.shutdown(socket.SHUT_WR)
                while chunk := await loop.sock_recv(connection, 1 << 18):
                    reply += chunk
            except asyncio.CancelledError:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                raise
            finally:
                demotion.cancel()
            return reply

    async def _fork(self) -> _Child | None:
        """The asking outlives a cancellation, so that a hung fork server is noticed even if no client waits so long."""
        asking = asyncio.create_task(self._ask_fork_server())
        try:
            return await asyncio.shield(asking)
        except asyncio.CancelledError:
            asking.add_done_callback(_dismiss)
            raise

    async def _ask_fork_server(self) -> _Child | None:
        """If there is no child in time, the fork server is replaced."""
        asked = self._fork_server
        connection, theirs = socket.socketpair()
        with contextlib.ExitStack() as cleanup, contextlib.suppress(OSError):
            cleanup.enter_context(connection).setblocking(False)
            with theirs:
                socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
            async with asyncio.timeout(self._limits.fork_seconds):
                pid = int.from_bytes(await asyncio.get_running_loop().sock_recv(connection, _PID_BYTES))
            if pid:
                cleanup.pop_all()
                return connection, pid
        if asked is self._fork_server and not self._closed:
            logger.warning("The process that compiles constraints has died or hung, and is replaced.")
            self._control.close()
            asked.kill()
            threading.Thread(target=asked.wait, daemon=True).start()  # one that is stuck in the kernel dies late
            self._start_fork_server()
        return None


def _dismiss(asking: asyncio.Task[_Child | None]) -> None:
    if not asking.cancelled() and (child := asking.result()):
        child[0].close()  # so it exits


def _lower_priority(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0) + _SLOW_NICENESS)


def run_fork_server() -> None:
    """The fork server's main loop. It ends when its standard input closes, as it does if the server dies."""
    limits = msgspec.json.decode(sys.argv[1], type=Limits)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    # One trial compile warms the caches that every child then inherits.
    _encoded_result(msgspec.json.encode(BuildInput(Constraint(json_object=True), leading_space=False)))
    gc.freeze()
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _run_child(connection, limits)
                finally:
                    os._exit(0)


def _run_child(connection: socket.socket, limits: Limits) -> None:
    connection.sendall(os.getpid().to_bytes(_PID_BYTES))
    os.nice(_NICENESS)
    os.dup2(1, 2)  # discards stderr, where a library that runs out of memory writes a long report
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError), open("/proc/self/statm") as sizes:  # Linux alone enforces this
        ceiling = int(sizes.read().split()[0]) * resource.getpagesize() + limits.memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (ceiling, ceiling))
    message = connection.makefile("rb")
    (cpu_seconds,) = struct.unpack(_SECONDS, message.read(struct.calcsize(_SECONDS)))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # the signal has no handler, so it stops native code too
    connection.sendall(_encoded_result(message.read()))
    connection.shutdown(socket.SHUT_WR)  # the server need not wait for the exit


def _encoded_result(build_input: bytes) -> bytes:
    try:
        result = _Result(build_artifacts(msgspec.json.decode(build_input, type=BuildInput)))
    except RequestError as error:
        result = _Result(refusal=str(error), param=error.param)
    except RecursionError:
        result = _Result(refusal="The constraint is nested too deeply.")
    except MemoryError:
        raise
    except Exception as error:
        result = _Result(refusal=f"The constraint cannot be compiled: {error}.")
    return msgspec.msgpack.encode(result)
