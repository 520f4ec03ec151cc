"""A real server on a loopback socket, on a thread of the test process."""

import asyncio
import threading
import time
from contextlib import contextmanager

import httpx2
import openai
import uvloop

from asyncspec.engine.defaults import load_defaults
from asyncspec.engine.driver import Engine
from asyncspec.types.config import EngineConfig
from gateway.app import create_app
from gateway.http.listener import bind
from gateway.http.server import Server
from gateway.http.service import Service, load_chat
from gateway.http.tls import Tls
from gateway.settings import GatewayConfig

PATIENCE = 60  # seconds


class RunningServer:
    def __init__(self, service, port):
        self.service = service
        self.engine = service.engine
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.ws_url = f"ws://127.0.0.1:{port}/v1/responses"
        key = service.config.api_key or "none"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)
        self.http = httpx2.Client(base_url=self.url, timeout=PATIENCE)  # sends no key

    def wait_until_idle(self):
        """Until no request is left in the engine, and no page in use."""
        wait_until(lambda: (stats := self.engine.stats()).running == stats.waiting == stats.pages_used == 0)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@contextmanager
def running_server(model, **settings):
    """`model` is a name, a folder or an engine. `settings` are fields of EngineConfig and GatewayConfig."""
    own = {name: settings.pop(name) for name in GatewayConfig.__struct_fields__ if name in settings}
    config = GatewayConfig(**{"port": 0, "drain_seconds": 1} | own)
    defaults = {"model": model, "threads": 1, "kv_cache_tokens": 8192}
    engine = Engine(EngineConfig(**defaults | settings)) if isinstance(model, str) else model
    sampling = load_defaults(engine.config, engine.files.checkpoint)
    service = Service(engine, load_chat(engine.files, config), sampling, config)
    with bind(config) as listener:
        server = Server(create_app(service), service, listener, Tls(config) if config.ssl_certfile else None)
        running = RunningServer(service, listener.getsockname()[1])
        loop = uvloop.new_event_loop()

        def run():
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(server.run_until_stopped())

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            with running.client, running.http:
                yield running
        finally:
            loop.call_soon_threadsafe(server.stop)
            thread.join(PATIENCE)
