"""The Ray Serve application. `serve run` deploys engines and a gateway; `asyncspec serve` deploys only engines."""

import asyncio
import gc
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray
from msgspec.structs import replace
from prometheus_client import Gauge
from ray import serve
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.routing import Mount

from asyncspec.chat.prompt import Chat
from asyncspec.engine.defaults import SamplingDefaults, load_defaults
from asyncspec.engine.driver import Engine
from asyncspec.models.files import ModelFiles, open_checkpoint
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import EngineError, StartupError
from gateway.app import create_app
from gateway.http.errors import logger
from gateway.http.service import Service, load_chat
from gateway.replicas.cluster import confine_replica, cpus_of
from gateway.replicas.fleet import Fleet
from gateway.replicas.replica import Replica
from gateway.replicas.wire import SILENCE, Address
from gateway.settings import GatewayConfig, settings_from

_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_FAILED_CHECKS = 3  # in a row, after which Serve replaces a replica
_UNLIMITED = 1 << 20  # requests at once, where Serve's default is 5; the gateway's own limits answer with 429


class EngineDeployment:
    async def __init__(self, config: EngineConfig) -> None:  # type: ignore[misc]  # Serve awaits it
        self._replica = Replica(await asyncio.to_thread(Engine, config))
        self._address = await self._replica.listen(confine_replica())
        gc.freeze()

    async def address(self) -> Address:
        return self._address

    async def check_health(self) -> None:
        if not self._replica.engine.healthy:
            raise EngineError("The engine has stopped.")

    async def __del__(self) -> None:
        if hasattr(self, "_address"):  # Serve calls this after a failed start too
            await self._replica.close()


class GatewayDeployment:
    async def __init__(self, config: EngineConfig, gateway: GatewayConfig, engines: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        confine_replica()
        logging.basicConfig()
        logger.setLevel(gateway.log_level.upper())
        files = ModelFiles.of(config)
        chat, defaults = load_chat(files, gateway), load_defaults(config, files.checkpoint)
        self._service = await _serve_fleet(config, chat, defaults, gateway, engines)

    def __serve_build_asgi_app__(self) -> Starlette:
        return Starlette(routes=[Mount("", create_app(self._service))])  # the outer app answers Serve's lifespan calls


def build(options: Mapping[str, Any]) -> serve.Application:
    """`options` are the flags of `asyncspec serve`, as the `args` of a Serve config file."""
    config, gateway = settings_from({"replicas": 1, **options})
    if gateway.ssl_certfile:
        raise StartupError("Under `serve run` the sockets are Ray's, so set up TLS in its http_options.")
    config = _pinned(config)
    ingress: serve.Deployment = serve.deployment(
        serve.ingress()(GatewayDeployment),
        name="Gateway",
        max_ongoing_requests=_UNLIMITED,
        graceful_shutdown_timeout_s=gateway.drain_seconds,
        ray_actor_options={"num_cpus": 0},
        logging_config=_QUIET,
    )
    return ingress.bind(config, gateway, _engines(config, gateway.replicas or 1))


@contextmanager
def deployed(
    config: EngineConfig,
    chat: Chat,
    defaults: SamplingDefaults,
    gateway: GatewayConfig,
    name: str,
    runner: asyncio.Runner,
) -> Iterator[Service]:
    """The engines as the application `name`, and a service for them on the runner's loop. Pin the revision first."""
    replicas = gateway.replicas or 1
    if not gateway.ray_address and (gpus := replicas * _gpus_of(config)) > _cluster_gpus():  # a cluster may yet grow
        raise StartupError(f"This machine has {_cluster_gpus()} GPUs, and the replicas need {gpus}.")
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    serve.start(proxy_location="Disabled", logging_config=_QUIET)
    try:
        engines = _deploy(_engines(config, replicas), name)
        yield runner.run(_serve_fleet(config, chat, defaults, gateway, engines))
    finally:
        if gateway.ray_address:  # a local Ray ends with this process
            serve.delete(name)


def _pinned(config: EngineConfig) -> EngineConfig:
    """With a commit for its revision, so that a replica that starts later has the same model as the others."""
    with suppress(StartupError):  # `serve run` may be given a model that only the cluster's nodes can read
        config = replace(config, revision=open_checkpoint(config.model, config.revision, config.hub_access).revision)
    return config


def _deploy(engines: serve.Application, name: str) -> DeploymentHandle[Any]:
    try:
        return serve.run(engines, name=name, route_prefix=None)
    except RuntimeError as error:
        tracebacks = "\n".join(status.message for status in serve.status().applications[name].deployments.values())
        cause = re.search(r"StartupError: (.*)", tracebacks)
        raise StartupError(cause[1] if cause else f"The replicas did not start. {error}") from None


def _cluster_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else 0


def _gpus_of(replica: EngineConfig) -> int:
    on_gpu = replica.device == "cuda" or (replica.device == "auto" and replica.runner != "native" and _cluster_gpus())
    return replica.tensor_parallel_size if on_gpu else 0


def _engines(config: EngineConfig, replicas: int) -> serve.Application:
    deployment = serve.deployment(
        EngineDeployment,
        name="Engine",
        num_replicas=replicas,
        max_ongoing_requests=_UNLIMITED,
        max_constructor_retry_count=1,
        health_check_period_s=2,
        health_check_timeout_s=SILENCE / _FAILED_CHECKS,  # while Serve lists a hung replica, no other can be found
        graceful_shutdown_wait_loop_s=0.1,
        ray_actor_options={"num_cpus": cpus_of(config), "num_gpus": _gpus_of(config)},
        logging_config=_QUIET,
    )
    return deployment.bind(config)


async def _serve_fleet(
    config: EngineConfig, chat: Chat, defaults: SamplingDefaults, gateway: GatewayConfig, engines: DeploymentHandle[Any]
) -> Service:
    fleet = Fleet(config)
    await fleet.start(partial(_addresses, engines))
    service = Service(fleet, chat, defaults, gateway)
    gauge = Gauge(
        "asyncspec:replicas_up", "Replicas that take requests.", ["model_name"], registry=service.prometheus.registry
    )
    gauge.labels(service.model_names[0]).set_function(lambda: len(fleet.live()))
    return service


async def _addresses(engines: DeploymentHandle[Any]) -> list[Address]:
    try:
        answers = await engines.broadcast("address").results_async(timeout_s=SILENCE, return_exceptions=True)
    except (RayServeException, ray.exceptions.RayError, TimeoutError):  # no replica is running
        return []
    return [answer for answer in answers if isinstance(answer, Address)]
