"""From settings to a service, on one engine or on replicas."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from asyncspec.engine.defaults import load_defaults
from asyncspec.engine.driver import Engine
from asyncspec.models.files import ModelFiles
from asyncspec.types.config import EngineConfig
from gateway.http.service import Service, load_chat
from gateway.replicas.cluster import connected, cpus_of
from gateway.settings import GatewayConfig


@contextmanager
def loaded(
    engine: EngineConfig, gateway: GatewayConfig, label: str, runner: asyncio.Runner
) -> Iterator[tuple[Service, ModelFiles]]:
    """`label` tells this process from the machine's others on a Ray cluster."""
    files = ModelFiles.of(engine)
    chat, defaults = load_chat(files, gateway), load_defaults(engine, files.checkpoint)
    if not gateway.replicas:
        yield Service(Engine(engine, files), chat, defaults, gateway), files
        return
    with connected(gateway.ray_address, cpus=gateway.replicas * cpus_of(engine)):
        from gateway.replicas.app import deployed  # imports Ray, which has to wait for `connected`

        # A server that was killed leaves its replicas on a cluster. The next one with its label takes their place.
        name = f"asyncspec-{socket.gethostname()}-{label}"
        engine = replace(engine, revision=files.checkpoint.revision)  # the commit that the tokenizer came from
        with deployed(engine, chat, defaults, gateway, name, runner) as service:
            yield service, files
