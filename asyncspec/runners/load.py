"""Chooses a runner for a checkpoint. Imports are lazy, so that the native runner never pays for torch."""

import ctypes
import logging
import math

from msgspec.structs import replace

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners.host import available_cores
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError, UnsupportedError
from asyncspec.types.runner import Runner

logger = logging.getLogger(__name__)


def load_runner(checkpoint: Checkpoint, config: EngineConfig, vocab_size: int, *, draft: bool = False) -> Runner:
    """`vocab_size` is the tokenizer's; the model's own may be padded beyond it."""
    if config.runner == "native" and config.device == "cuda":
        raise StartupError("The native runner works on the CPU only, so it cannot use device cuda.")
    ranks = config.tensor_parallel_size
    config = replace(config, threads=config.threads or max(1, available_cores() // ranks))
    sharded = ranks > 1 and not draft  # a draft model is small, and its heads may not divide
    if sharded:
        _check_sharding(checkpoint, config)
    cuda = _uses_gpu(config)
    if config.device == "cuda" and not cuda:
        raise StartupError("Device cuda was asked for, but torch finds no NVIDIA GPU.")

    if sharded:
        reason = f"it is sharded over {ranks} ranks"
    elif cuda:
        reason = "there is an NVIDIA GPU"
    elif config.runner == "torch":
        reason = "it was asked for"
    else:
        try:
            return _load_native(checkpoint, config, vocab_size)
        except UnsupportedError as obstacle:
            if config.runner == "native":
                raise StartupError(f"The native runner cannot serve {checkpoint.name}: {obstacle}.") from None
            reason = f"the native one cannot serve it: {obstacle}"
    logger.info("%s runs on the torch runner, because %s.", checkpoint.name, reason)

    from asyncspec.runners.torch.ranks import ShardedRunner
    from asyncspec.runners.torch.runner import TorchRunner

    device = "cuda" if cuda else "cpu"
    runner = (ShardedRunner if sharded else TorchRunner)(checkpoint, config, vocab_size, device)
    runner.info = replace(runner.info, reason=reason)
    return runner


def gpu_bytes(config: EngineConfig) -> int:
    """The memory of the GPU that the model will run on, or 0."""
    if not _uses_gpu(config):
        return 0

    import torch

    memory: int = torch.cuda.get_device_properties().total_memory
    return memory


def _check_sharding(checkpoint: Checkpoint, config: EngineConfig) -> None:
    ranks = config.tensor_parallel_size
    if config.runner == "native":
        raise StartupError(f"The native runner cannot shard a model, so tensor_parallel_size cannot be {ranks}.")
    text = checkpoint.text_config
    heads = text.get("num_attention_heads") or 0  # under another name, it is transformers that checks
    kv_heads = text.get("num_key_value_heads") or heads
    if (common := math.gcd(heads, kv_heads)) % ranks:
        sizes = ", ".join(str(size) for size in range(1, common + 1) if common % size == 0)
        raise StartupError(
            f"tensor_parallel_size is {ranks}, which does not divide both the {heads} attention heads and the "
            f"{kv_heads} key-value heads of {checkpoint.name}; the sizes that do are {sizes}."
        )


def _load_native(checkpoint: Checkpoint, config: EngineConfig, vocab_size: int) -> Runner:
    try:
        from asyncspec.runners.cpu.runner import NativeRunner
    except ImportError as error:
        if config.runner == "auto":
            logger.warning("The C++ kernels are missing, so the slower torch runner serves. Reinstall with a compiler.")
        raise UnsupportedError(f"its C++ extension did not load ({error})") from None

    runner = NativeRunner(checkpoint, config, vocab_size)
    reason = "it was asked for" if config.runner == "native" else "the CPU kernels fit it"
    logger.info("%s runs on the native runner, because %s.", checkpoint.name, reason)
    if config.dtype != "auto":
        logger.warning("dtype is a setting of the torch runner; the native one follows quantization instead.")
    return runner


def _uses_gpu(config: EngineConfig) -> bool:
    return config.runner != "native" and config.device != "cpu" and _has_gpu()


def _has_gpu() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # the driver; without it there is no need to import torch and ask
    except OSError:
        return False

    import torch

    return torch.cuda.is_available()
