"""Every use of transformers that has no public interface. pyproject.toml caps its version for this module's sake."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import DistributedConfig
from transformers.distributed import mixin
from transformers.distributed.utils import TransformersDeviceMesh


def uses_attention_interface(model_class: Any) -> bool:
    """Known before any weight is read. The public `is_backend_compatible` says no to families that we can serve."""
    return bool(model_class._can_set_attn_implementation())


def keep_weights_compressed(model: Any) -> None:
    """Removes the hook with which compressed-tensors would wrap every module for offloading, at the first step."""
    model.hf_quantizer.compressor.remove_decompression_hook(model)


@contextmanager
def one_axis_meshes(device: torch.device) -> Iterator[None]:
    """Inside this block, `from_pretrained` shards over the default process group, and loads onto `device`.

    It ignores its `device_mesh` argument, and the mesh that it builds has two faults. It is on the accelerator that
    torch was built for, even if there is none or the CPU was asked for. And each axis of length 1 gets a process
    group, whose thread polls while the server is idle.
    """

    def initialize(config: DistributedConfig) -> tuple[torch.device, TransformersDeviceMesh]:
        size = torch.distributed.get_world_size()
        dense, experts = (init_device_mesh(device.type, (size,), mesh_dim_names=(axis,)) for axis in ("tp", "ep"))
        own_device = torch.device("cuda", torch.distributed.get_rank()) if device.type == "cuda" else device
        return own_device, _Meshes(dense, experts)

    names = vars(mixin)
    original, names["initialize_distributed_mesh"] = names["initialize_distributed_mesh"], initialize
    try:
        yield
    finally:
        names["initialize_distributed_mesh"] = original


class _Meshes(TransformersDeviceMesh):
    def get_mesh(self, dims: str | tuple[str, ...]) -> DeviceMesh:
        """transformers asks for ("pp", "fsdp", "tp"), of which we have only the last."""
        return super().get_mesh(dims if isinstance(dims, str) else dims[-1])
