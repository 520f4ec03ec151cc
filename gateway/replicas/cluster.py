"""Joins a Ray cluster, or starts one that only this process can use and that contacts nothing outside.

Ray reads its environment when it is imported, so nothing may import it before `connected` does.
"""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from urllib.parse import urlsplit

from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError, first_line
from gateway.http.access import is_loopback
from gateway.replicas import ray_internals

_JOIN_SECONDS = 10
_OBJECT_STORE_BYTES = 80 << 20  # near Ray's minimum, since we store no objects


def cpus_of(replica: EngineConfig) -> int:
    return (replica.threads or 1) * replica.tensor_parallel_size


@contextmanager
def connected(address: str | None, cpus: int) -> Iterator[str]:
    """Yields the cluster's address. With none given, starts a local Ray that has `cpus` to give out."""
    if not find_spec("ray"):
        raise StartupError("Replicas need Ray: pip install 'asyncspec[ray]'.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None or is_loopback(urlsplit(f"//{address}").hostname or ""):
        os.environ.update(ray_internals.LOOPBACK_ENVIRONMENT)
    if address is None:
        os.environ["RAY_AUTH_MODE"] = "token"  # Ray runs any code that it is sent, and loopback is open to every user
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Serve's own code raises them

    import ray

    try:
        if address is None:
            ray_internals.init_on_loopback(
                num_cpus=cpus, object_store_memory=_OBJECT_STORE_BYTES, logging_level=logging.WARNING
            )
        else:
            _join(address)
        yield ray.get_runtime_context().gcs_address
    finally:
        ray.shutdown()


def confine_replica() -> str:
    """Keeps this replica to loopback if its node is, and returns the node's address. Call it from the constructor."""
    import ray

    host: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if is_loopback(host):
        ray_internals.bind_replica_to_loopback()
    return host


def _join(address: str) -> None:
    import ray

    try:
        if (head := urlsplit(f"//{address}")).port:  # ray.init would retry a closed port for minutes
            socket.create_connection((head.hostname, head.port), _JOIN_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise StartupError(f"The Ray cluster at {address} cannot be joined: {first_line(error)}.") from None
