"""One rank's part in tensor parallelism: its process group, and its share of the weights under transformers' plan."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import DistributedConfig

from asyncspec.runners.torch import torch_internals, transformers_internals

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_TIMEOUT = timedelta(minutes=30)  # covers a slow load or compile; an idle server waits in no collective


def join(rendezvous: str, rank: int, size: int, device: str) -> None:
    """Returns once every rank has called it. They meet in a file, and listen on loopback alone."""
    os.environ.update(
        GLOO_SOCKET_IFNAME=_LOOPBACK,
        NCCL_SOCKET_IFNAME=_LOOPBACK,
        LOCAL_RANK=str(rank),  # libraries read it to find this rank's GPU
        TORCH_NCCL_ASYNC_ERROR_HANDLING="0",  # or NCCL would kill the server before it reports the error
    )
    if device == "cuda":
        torch.cuda.set_device(rank)
    excepthook = sys.excepthook
    backend = "nccl" if device == "cuda" else "gloo"
    store = dist.FileStore(rendezvous, size)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    sys.excepthook = excepthook  # torch's own would put "[rank0]" before each line of the user's tracebacks


def leave(device: str) -> None:
    """Leaves the group without waiting for other ranks, and wakes any thread that waits in NCCL for a dead one."""
    if not dist.is_initialized():
        return
    if device == "cuda":
        torch_internals.abort_process_groups()
    else:
        dist.destroy_process_group()


@contextmanager
def load_options(hf_config: Any, size: int, device: torch.device, fp8: bool) -> Iterator[dict[str, Any]]:
    """The arguments with which `from_pretrained`, inside this block, reads only this rank's share."""
    text_config = hf_config.get_text_config()
    # The plan would split FP8 scales along the wrong axis. So they load whole, and `unwrap_shards` splits them.
    linears = [
        name for name, style in text_config.base_model_tp_plan.items() if "colwise" in style or "rowwise" in style
    ]
    scales = {f"model.{name}.weight_scale": "replicate" for name in linears if fp8 and name.startswith("layers.")}
    experts = size if text_config.base_model_ep_plan else 1  # each rank gets whole experts
    with transformers_internals.one_axis_meshes(device):
        yield {"distributed_config": DistributedConfig(tp_size=size, tp_plan=scales or None, ep_size=experts)}


def unwrap_shards(model: nn.Module) -> None:
    """Gives each linear layer plain tensors, which transformers would otherwise unwrap at every call."""
    for module in model.modules():
        if not isinstance(module, nn.Linear) or not isinstance(module.weight, DTensor):
            continue
        own = {name: part.to_local() for name, part in module.named_parameters() if isinstance(part, DTensor)}
        scale = getattr(module, "weight_scale", None)  # [1, outputs]
        if scale is not None and module.weight.placements[0].is_shard(0):
            own["weight_scale"] = scale.chunk(dist.get_world_size(), 1)[dist.get_rank()].clone()
        for name, part in own.items():
            setattr(module, name, nn.Parameter(part, requires_grad=False))
