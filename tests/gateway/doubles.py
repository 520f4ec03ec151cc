"""Ways to decide what an engine says, and when."""

import threading

from asyncspec.engine.driver import Engine
from asyncspec.engine.stream import Stream
from asyncspec.types.events import Event, Finish, Speculation


class ScriptedEngine(Engine):
    """Answers every request with `steps`, a text for each, since a tiny model never writes a call of its own accord."""

    steps = ()

    async def submit(self, request):
        stream = Stream(0, None, 1, lambda stream: None)
        finish = Finish("stop", None, len(self.steps), 0, Speculation())
        for number, text in enumerate(self.steps, 1):
            stream.put(Event(0, [5], text, ["sampled"], 0, finish=finish if number == len(self.steps) else None))
        return stream


class Gate:
    """Holds each call of a method until the test lets it pass."""

    def __init__(self, monkeypatch, owner, name):
        self.arrivals = 0
        self.failure = None  # raised by the next call that passes
        self._passes = threading.Semaphore(0)
        method = getattr(owner, name)

        def gated(*args, **kwargs):
            self.arrivals += 1
            self._passes.acquire()
            failure, self.failure = self.failure, None
            if failure:
                raise failure
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, gated)

    def let_pass(self, calls):
        self._passes.release(calls)

    def open(self):
        self.let_pass(100_000)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.open()


def gate_steps(monkeypatch, server):
    return Gate(monkeypatch, server.engine._core.runner, "forward")
