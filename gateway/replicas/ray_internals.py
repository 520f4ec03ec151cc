"""Every use of Ray that has no public interface. pyproject.toml caps Ray's version for this module's sake.

All of them keep Ray to loopback. If a name has moved, they raise before Ray starts or opens a port.
Ray is imported late, because it reads its environment on import.
"""

from typing import Any

from asyncspec.types.errors import StartupError

# Despite its name, it works on Linux too. Without it Ray swaps 127.0.0.1 for the address that routes to 8.8.8.8.
LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def init_on_loopback(**options: Any) -> None:
    """`ray.init` for a new local cluster that contacts nothing outside. Needs `LOOPBACK_ENVIRONMENT`."""
    import ray
    from ray._private.node import Node
    from ray._private.ray_constants import ENABLE_RAY_CLUSTER

    if ENABLE_RAY_CLUSTER:
        raise StartupError("Ray was imported too early to be kept to loopback.")
    # Even with the dashboard and usage reports off, Ray starts the dashboard's process, which then asks three clouds'
    # metadata services where it is. No setting prevents that.
    start_dashboard = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        ray.init(
            "local",
            resources={"TPU": 0},  # a TPU that it found would be looked up in Google's metadata service
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _system_config={"enable_metrics_collection": False, "prestart_worker_first_driver": False},
            **options,
        )
    finally:
        Node.start_api_server = start_dashboard  # type: ignore[method-assign]


def bind_replica_to_loopback() -> None:
    """Serve opens a replica's gRPC port on every interface, just after its constructor, and has no setting for it."""
    from ray.serve._private import replica

    names = vars(replica)
    add_port = names["add_port_to_grpc_server"]
    names["add_port_to_grpc_server"] = lambda server, _: add_port(server, "127.0.0.1:0")
