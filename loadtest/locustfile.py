"""Polite users over SSE and WebSocket, and rude ones. A headless run exits with 1 if anything failed."""

import argparse
import logging
import random
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from http.client import HTTPException
from pathlib import Path

from locust import User, constant, events, task
from locust.env import Environment
from websocket import WebSocketException

from loadtest.client import DEFAULT_URL, Server
from loadtest.reply import Reply, ReplyError
from loadtest.users.rudeness import acts
from loadtest.users.transports import Socket, chat_over_sse
from loadtest.validity import kind_of, violation
from loadtest.workload import SAMPLE, Body, WorkloadError, read_workload

_PAUSE_AFTER_FAILURE = 1  # seconds, or users would spin against a server that is down


@cache
def _workload(path: str) -> list[Body]:
    return read_workload(Path(path))


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", default=str(SAMPLE), help="A JSONL file of chat requests")
    parser.add_argument("--pause", type=float, default=10, help="Seconds for which a rude user stops reading")


def _check_workload(environment: Environment, **_: object) -> None:
    try:
        _workload(getattr(environment.parsed_options, "workload", str(SAMPLE)))
    except WorkloadError as error:
        raise SystemExit(str(error)) from None


def _fail_if_nothing_ended(environment: Environment, **_: object) -> None:
    """A hung server fails no request, and handshakes and hang-ups still succeed against it."""
    options, stats = environment.parsed_options, environment.stats
    polite = any(issubclass(user, _PoliteUser) for user in environment.user_classes)
    ended = any(statistic == "TTFT" for _, statistic in stats.entries) if polite else stats.total.num_requests
    if options and options.headless and not options.worker and not ended:
        logging.error("No request ended during the run.")
        environment.process_exit_code = 1


events.init_command_line_parser.add_listener(_add_options)  # type: ignore[no-untyped-call]
events.init.add_listener(_check_workload)  # type: ignore[no-untyped-call]
events.quitting.add_listener(_fail_if_nothing_ended)  # type: ignore[no-untyped-call]


class _BaseUser(User):
    abstract = True
    host = DEFAULT_URL
    transport: str

    @property
    def server(self) -> Server:
        return Server("the server", self.host)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Counts the block as one request."""
        started = time.perf_counter()
        try:
            yield
        except (ReplyError, OSError, HTTPException, WebSocketException) as error:
            self._fire(name, started, error)
            time.sleep(_PAUSE_AFTER_FAILURE)
        else:
            self._fire(name, started, None)

    def _fire(self, name: str, started: float, error: Exception | None) -> None:
        elapsed = 1000 * (time.perf_counter() - started)
        self.environment.events.request.fire(
            request_type=self.transport, name=name, response_time=elapsed, response_length=0, exception=error
        )


class _PoliteUser(_BaseUser):
    abstract = True
    weight = 3

    def work_through_the_requests(self, send: Callable[[Body], Reply]) -> None:
        """Each pass has a salt of its own, so that the server has not seen its requests before."""
        requests, salt = _workload(self.environment.parsed_options.workload), secrets.token_hex()
        for body in random.sample(requests, len(requests)):
            with self.attempt(kind_of(body)):
                reply = send({"temperature": random.choice([0, 1]), "cache_salt": salt} | body)
                self._log("TTFT", kind_of(body), reply.ttft)
                if reply.tpot:
                    self._log("TPOT", kind_of(body), reply.tpot)
                if problem := violation(body, reply):
                    if reply.finish_reason != "length":
                        raise ReplyError(f"The reply is invalid: {problem}.")
                    self._log("Cut", kind_of(body), reply.latency)

    def _log(self, statistic: str, kind: str, seconds: float) -> None:
        """A row of its own, which stays out of the totals: those count requests."""
        self.environment.stats.entries[f"{self.transport} {kind}", statistic].log(1000 * seconds, 0)


class SseUser(_PoliteUser):
    transport = "SSE"

    @task
    def chat(self) -> None:
        self.work_through_the_requests(lambda body: chat_over_sse(self.server, body))


class WebSocketUser(_PoliteUser):
    transport = "WS"

    @task
    def chat(self) -> None:
        connection = None
        with self.attempt("connect"):
            connection = Socket(self.server)
        if connection:
            with connection:
                self.work_through_the_requests(connection.chat)


class RudeUser(_BaseUser):
    transport = "Rude"
    wait_time = constant(0.1)

    @task
    def misbehave(self) -> None:
        choices = list(acts(self.environment.parsed_options.pause).items())
        for name, act in random.sample(choices, len(choices)):
            with self.attempt(name):
                act(self.server)
            self.wait()  # type: ignore[no-untyped-call]
