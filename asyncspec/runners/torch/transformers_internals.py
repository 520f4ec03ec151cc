"""Every use of transformers that has no public interface. pyproject.toml caps its version for this module's sake."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import DistributedConfig, modeling_utils
from transformers.distributed import mixin
from transformers.distributed.utils import TransformersDeviceMesh
from transformers.quantizers.auto import AutoHfQuantizer


def uses_attention_interface(model_class: Any) -> bool:
    """Known before any weight is read. The public `is_backend_compatible` says no to families that we can serve."""
    return bool(model_class._can_set_attn_implementation())


def keep_weights_compressed(model: Any) -> None:
    """Removes the hook with which compressed-tensors would wrap every module for offloading, at the first step."""
    model.hf_quantizer.compressor.remove_decompression_hook(model)


def check_packages(settings: dict[str, Any]) -> None:
    """Raises the ImportError with which `from_pretrained` would name a package that this quantization needs."""
    with suppress(ValueError, TypeError, RuntimeError):  # any other fault is for the load to judge
        quantizer: Any = AutoHfQuantizer.from_config(dict(settings))
        quantizer.validate_environment(device_map=None, weights_only=True)


def fetch_kernels(method: str) -> None:
    """Raises if the hub's kernels for fp8 or mxfp4 cannot be had. transformers would find out too late to widen."""
    from transformers.integrations import finegrained_fp8, hub_kernels

    if method == "fp8":
        finegrained_fp8.load_finegrained_fp8_kernel()
    else:
        hub_kernels.get_kernel("kernels-community/gpt-oss-triton-kernels", version=1)


def mxfp4_bytes(module: Any) -> int:
    """The size of gpt-oss's packed experts, which are Triton's objects and not parameters. 0 for any other module."""
    if getattr(module, "down_proj_precision_config", None) is None:
        return 0
    weights: int = 3 * len(module.down_proj_bias) * module.hidden_size * module.intermediate_size
    return weights // 32 * 17


@contextmanager
def reserving_no_memory() -> Iterator[None]:
    """Inside this block, `from_pretrained` does not begin by taking GPU memory for the whole model at full size."""
    with _replaced(modeling_utils, "caching_allocator_warmup", lambda *arguments: None):
        yield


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

    with _replaced(mixin, "initialize_distributed_mesh", initialize):
        yield


@contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)


class _Meshes(TransformersDeviceMesh):
    def get_mesh(self, dims: str | tuple[str, ...]) -> DeviceMesh:
        """transformers asks for ("pp", "fsdp", "tp"), of which we have only the last."""
        return super().get_mesh(dims if isinstance(dims, str) else dims[-1])
