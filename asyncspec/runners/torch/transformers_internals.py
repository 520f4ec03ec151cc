"""Every use of transformers that has no public interface. pyproject.toml caps its version for this module's sake."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import DistributedConfig, modeling_utils
from transformers.activations import ACT2FN
from transformers.distributed import mixin
from transformers.distributed.utils import TransformersDeviceMesh
from transformers.quantizers.auto import AutoHfQuantizer

_DELTA_LAYERS = {
    "transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5GatedDeltaNet",
    "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe.Qwen3_5MoeGatedDeltaNet",
    "transformers.models.qwen3_next.modeling_qwen3_next.Qwen3NextGatedDeltaNet",
}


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


class DeltaLayer:
    """The parts of a Gated DeltaNet module."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.filters: Tensor = module.conv1d.weight  # [channels, 1, taps]
        self.activation: Callable[[Tensor], Tensor] = ACT2FN[module.activation]
        self.log_rates: Tensor = module.A_log
        self.biases: Tensor = module.dt_bias

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """From [1, tokens, hidden size], each token's row, and its gate as [tokens, value heads, value size]."""
        module = self.module
        if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next, whose outputs are ordered by key head
            joined = module.in_proj_qkvz(hidden), module.in_proj_ba(hidden)
            query, key, value, gate, strength, decay = module.fix_query_key_value_ordering(*joined)
            parts = [query, key, value, strength, decay]
        else:
            gate = module.in_proj_z(hidden)
            parts = [module.in_proj_qkv(hidden), module.in_proj_b(hidden), module.in_proj_a(hidden)]
        rows = torch.cat([part[0].flatten(1) for part in parts], 1)
        return rows, gate.reshape(len(rows), -1, module.head_v_dim)

    def finish(self, mixed: Tensor, gate: Tensor) -> Tensor:
        gated = self.module.norm(mixed.flatten(0, 1), gate.flatten(0, 1))
        output: Tensor = self.module.out_proj(gated.view(1, len(mixed), -1))
        return output


def delta_layers(model: Any) -> list[DeltaLayer]:
    """Those of the families that we have compared. A checkpoint's own code has none, whatever it calls its classes."""
    named = ((f"{type(module).__module__}.{type(module).__name__}", module) for module in model.modules())
    return [DeltaLayer(module) for name, module in named if name in _DELTA_LAYERS]


@cache
def plain_delta_rule() -> Callable[..., tuple[Tensor, Tensor]]:
    """The chunked form, without the wrappers that would choose a library's kernel unproven, or else warn."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    wrapped = torch_chunk_gated_delta_rule
    if isinstance(wrapped, nn.Module):  # if the `kernels` package is installed
        wrapped = inspect.getclosurevars(type(wrapped).forward).nonlocals["func"]
    rule: Callable[..., tuple[Tensor, Tensor]] = inspect.unwrap(wrapped)
    return rule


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
