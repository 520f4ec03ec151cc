"""Compiles in short-lived processes, so that a limit really stops the work and nothing holds the server's GIL.

One idle process has the libraries loaded. It forks a worker for each socket that the server passes it. The worker
writes its process id, reads an order up to the end of the stream, writes the result and exits.
"""

import asyncio
import contextlib
import gc
import os
import resource
import signal
import socket
import subprocess
import sys

import msgspec
from msgspec import Struct

from asyncspec.guides.compiler.artifacts import Blueprint, Order, draw_up
from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import EngineError, RequestError

_NICENESS = 5  # running replies come first
_SLOW_SECONDS = 0.25  # a worker that takes longer is nicer still: beside a busy thread, it gets a tenth of a core
_SLOW_NICENESS = 10
_PID_BYTES = 4


class Limits(Struct, frozen=True):
    constraint_bytes: int = 1 << 20  # as JSON
    cpu_seconds: float = 3
    wall_seconds: float = 20  # on a busy machine, and with the wait for a worker
    memory_bytes: int = 512 << 20
    workers: int = 8
    cached_guides: int = 512
    cached_bytes: int = 128 << 20


class _Result(Struct):
    blueprint: Blueprint | None = None
    refusal: str = ""
    param: str | None = None


class Workers:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._slots = asyncio.Semaphore(limits.workers)
        self._closed = False
        self._start_parent()

    async def draw_up(self, order: bytes) -> tuple[Blueprint, int]:
        """The blueprint for an Order in JSON, and its size in bytes. Cancelling this ends the worker."""
        limits = self._limits
        try:
            async with asyncio.timeout(limits.wall_seconds), self._slots:
                reply = await self._exchange(order)
            result = msgspec.msgpack.decode(reply, type=_Result)
        except TimeoutError:
            raise RequestError(f"The constraint did not compile within {limits.wall_seconds:g} s.") from None
        except (ConnectionError, msgspec.DecodeError):
            cost = f"{limits.cpu_seconds:g} s or {limits.memory_bytes >> 20} MiB"
            raise RequestError(f"The constraint is too complex: compiling it takes more than {cost}.") from None
        if result.blueprint is None:
            raise RequestError(result.refusal, result.param)
        return result.blueprint, len(reply)

    def close(self) -> None:
        self._closed = True
        self._control.close()
        if self._parent.poll() is None:
            os.killpg(self._parent.pid, signal.SIGKILL)
            self._parent.wait()

    def _start_parent(self) -> None:
        self._control, theirs = socket.socketpair()
        limits = msgspec.json.encode(self._limits).decode()
        # Forking is safe only without threads.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self._parent = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", limits],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment,
                process_group=0,  # Ctrl-C is for the server
            )

    async def _exchange(self, order: bytes) -> bytearray:
        loop = asyncio.get_running_loop()
        connection, theirs = socket.socketpair()
        with connection:
            connection.setblocking(False)
            with theirs:
                self._ask_for_worker(theirs)
            pid = int.from_bytes(await loop.sock_recv(connection, _PID_BYTES))
            if not pid:
                raise EngineError("The process that compiles constraints has stopped.")
            reply = bytearray()
            demotion = loop.call_later(_SLOW_SECONDS, _demote, pid)
            try:
                await loop.sock_sendall(connection, order)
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

    def _ask_for_worker(self, connection: socket.socket) -> None:
        """If none can be had, the other end of the connection finds it closed."""
        if not self._closed and self._parent.poll() is not None:
            self._control.close()
            self._start_parent()
        with contextlib.suppress(OSError):
            socket.send_fds(self._control, [b"\0"], [connection.fileno()])


def _demote(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0) + _SLOW_NICENESS)


def serve() -> None:
    """The idle process. It ends when the server closes its standard input, or dies."""
    limits = msgspec.json.decode(sys.argv[1], type=Limits)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    _answer(msgspec.json.encode(Order(Constraint(json_object=True), leading_space=False)))  # warms every cache
    gc.freeze()
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _work(connection, limits)
                finally:
                    os._exit(0)


def _work(connection: socket.socket, limits: Limits) -> None:
    connection.sendall(os.getpid().to_bytes(_PID_BYTES))
    os.nice(_NICENESS)
    os.dup2(1, 2)  # a library that runs out of memory says so at length
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError), open("/proc/self/statm") as sizes:  # Linux alone enforces this
        ceiling = int(sizes.read().split()[0]) * resource.getpagesize() + limits.memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (ceiling, ceiling))
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)  # the signal has no handler, so it stops native code too
    connection.sendall(_answer(connection.makefile("rb").read()))
    connection.shutdown(socket.SHUT_WR)  # the server need not wait for the exit


def _answer(order: bytes) -> bytes:
    try:
        result = _Result(draw_up(msgspec.json.decode(order, type=Order)))
    except RequestError as error:
        result = _Result(refusal=str(error), param=error.param)
    except RecursionError:
        result = _Result(refusal="The constraint is nested too deeply.")
    except MemoryError:
        raise
    except Exception as error:
        result = _Result(refusal=f"The constraint cannot be compiled: {error}.")
    return msgspec.msgpack.encode(result)
