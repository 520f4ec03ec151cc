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
from asyncspec.types.errors import StartupError
from gateway.http.access import is_loopback

# Despite its name, it works on Linux too. Without it Ray swaps 127.0.0.1 for the address that routes to 8.8.8.8.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_JOIN_SECONDS = 10
_OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray takes; nothing of ours goes there


def cpus_of(replica: EngineConfig) -> int:
    return (replica.threads or 1) * replica.tensor_parallel_size


@contextmanager
def connected(address: str | None, cpus: int) -> Iterator[str]:
    """Yields the cluster's address. With none given, starts a local Ray that has `cpus` to give out."""
    if not find_spec("ray"):
        raise StartupError("Replicas need Ray: pip install 'asyncspec[ray]'.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None or is_loopback(urlsplit(f"//{address}").hostname or ""):
        os.environ.update(_LOOPBACK_ONLY)
    if address is None:
        os.environ["RAY_AUTH_MODE"] = "token"  # Ray runs any code that it is sent, and loopback is open to every user
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Serve warns of its own calls

    import ray

    try:
        _start(cpus) if address is None else _join(address)
        yield ray.get_runtime_context().gcs_address
    finally:
        ray.shutdown()


def confine_replica() -> str:
    """The address of this replica's node. Call it from the deployment's constructor.

    Next, Serve opens a gRPC port for the replica on every interface, even where the rest of Ray keeps to loopback.
    """
    import ray
    from ray.serve._private import replica

    host: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if is_loopback(host):
        names = vars(replica)
        add_port = names["add_port_to_grpc_server"]  # a Ray that lacks it fails here, rather than open the port
        names["add_port_to_grpc_server"] = lambda server, _: add_port(server, "127.0.0.1:0")
    return host


def _join(address: str) -> None:
    import ray

    try:
        if (head := urlsplit(f"//{address}")).port:  # Ray would keep trying for minutes
            socket.create_connection((head.hostname, head.port), _JOIN_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StartupError(f"The Ray cluster at {address} cannot be joined: {cause}.") from None


def _start(cpus: int) -> None:
    from unittest.mock import patch

    import ray
    from ray._private import node, ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise StartupError("Ray was imported too early to be kept to loopback.")
    # Even with the dashboard and usage reports off, Ray starts the dashboard's process, which then asks three clouds'
    # metadata services where it is. No setting prevents that.
    with patch.object(node.Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # a TPU that it found would be looked up in Google's metadata service
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
            _node_ip_address="127.0.0.1",
            _system_config={"enable_metrics_collection": False, "prestart_worker_first_driver": False},
        )
