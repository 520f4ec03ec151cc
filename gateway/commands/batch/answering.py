"""Sends each line through the server's own app, without a socket, and writes the replies in the lines' order."""

import asyncio
import random
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import msgspec
from msgspec import Raw, Struct
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from asyncspec.engine.watchdog import DaemonThread
from asyncspec.types.errors import StartupError
from gateway.app import create_app
from gateway.commands.batch.backlog import Backlog
from gateway.commands.batch.lines import Line
from gateway.commands.batch.output import Failure, Output, Response, output_line
from gateway.commands.batch.progress import Progress
from gateway.http.errors import REQUEST_ID
from gateway.http.service import Service

_ATTEMPTS = 3  # at a line on which the server fails
_PAUSE_SECONDS = 0.5  # before another attempt
_LAST_WRITE_SECONDS = 1  # that a stopped job waits for a pipe that nobody reads
_ABSENT = (None, Raw(b"null"), Raw(b'""'))


class _Detail(Struct):
    message: str
    type: str
    code: str | None = None


class _Refusal(Struct):
    """What the errors of all protocols have in common."""

    error: _Detail


class Answering:
    def __init__(self, service: Service, backlog: Backlog, progress: Progress, foreign_model: str | None) -> None:
        """Lines that name `foreign_model` go to the one that is served."""
        self._service = service
        self._app = create_app(service)
        self._backlog = backlog
        self._progress = progress
        self._foreign_model = foreign_model
        self._answered = asyncio.Event()

    async def run(self, output: Output, at_once: int) -> None:
        """Raises StartupError if the engine stops or the output cannot be written."""
        lines, count = iter(self._backlog), len(self._backlog)
        try:
            async with asyncio.TaskGroup() as group:
                workers = [group.create_task(self._work(lines)) for _ in range(min(at_once, count))]
                for worker in workers:
                    worker.add_done_callback(lambda _: self._answered.set())
                await self._write(output, lambda: all(worker.done() for worker in workers))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _write(self, output: Output, finished: Callable[[], bool]) -> None:
        """On a thread, since the engine would take a loop that waits for a pipe for a step that hangs."""
        with closing(DaemonThread("output", _LAST_WRITE_SECONDS)) as thread:
            while (data := self._backlog.take_replies()) or not finished():
                if data:
                    await thread.run(partial(output.write, data))
                else:
                    self._answered.clear()
                    await self._answered.wait()

    async def _work(self, lines: Iterator[Line]) -> None:
        for line in lines:
            response, failure = (None, Failure("invalid_line", line.fault)) if line.fault else await self._ask(line)
            if failure:
                failure.message = f"Line {line.number}: {failure.message}"
            if failure and response and response.status_code >= 500:  # no answer, so the next run tries again
                self._backlog.remove(line.id)
                self._progress.leave(failure.message)
            else:
                self._backlog.answer(line, output_line(line, response, failure))
                self._progress.count(response, failed=bool(failure))
            self._answered.set()
            await asyncio.sleep(0)  # a run of bad lines never waits, and would hold up the engine and Ctrl-C

    async def _ask(self, line: Line) -> tuple[Response | None, Failure | None]:
        body, attempts = self._body(line), 0
        while (response := await _post(self._app, line.url, body)).status_code != 200:
            if not response.request_id and response.status_code < 429:  # no endpoint has seen it
                return None, Failure("invalid_line", f"There is no POST route {line.url[:200]}.")
            detail = msgspec.json.decode(response.body, type=_Refusal).error
            if not self._service.engine.healthy:
                raise StartupError(detail.message)
            attempts += response.status_code >= 500
            if response.status_code < 429 or attempts == _ATTEMPTS:
                return response, Failure(detail.code or detail.type, detail.message)
            await asyncio.sleep(_PAUSE_SECONDS)
        return response, None

    def _body(self, line: Line) -> bytes:
        try:
            fields = msgspec.json.decode(line.body, type=dict[str, Raw])
        except RecursionError:  # the stack is deeper here than where the line was read; its route refuses it
            return line.body
        own: dict[str, object] = {}
        if line.model == self._foreign_model:
            own["model"] = self._service.model_names[0]
        # The server deals out seeds in order, so a resumed job would draw its first samples again.
        if (seed := self._service.config.seed) is not None and fields.get("seed") in _ABSENT:
            own["seed"] = random.Random(f"{seed} {line.id}").getrandbits(31)
        return msgspec.json.encode(fields | own)


async def _post(app: ASGIApp, url: str, body: bytes) -> Response:
    path, _, query = url.partition("?")
    scope = {"type": "http", "method": "POST", "path": path, "query_string": query.encode(), "headers": []}
    inbox: asyncio.Queue[Message] = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":  # a second one is the error of a reply that failed midway
            sent.clear()
        sent.append(message)

    await app(scope, inbox.get, send)
    start, *parts = sent
    request_id = Headers(raw=start["headers"]).get(REQUEST_ID, "")
    return Response(start["status"], request_id, Raw(b"".join(part.get("body", b"") for part in parts)))
