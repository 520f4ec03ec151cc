"""Loads AWQ, GPTQ and compressed-tensors with our own readers, as a model that transformers takes for a plain one.

It gets each quantized weight widened, at the moment that it asks for it. For a projection that is to stay packed, it
gets a placeholder that takes no memory, and we replace that module afterwards.
"""

import copy
import logging
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.encoding import Encoding
from asyncspec.models.quantized.methods import converter
from asyncspec.models.quantized.parts import ungrouped
from asyncspec.models.safetensors import open_files, short_name
from asyncspec.models.tensor import Tensor, Tensors
from asyncspec.runners.torch import transformers_internals
from asyncspec.runners.torch.attention import IMPLEMENTATION
from asyncspec.runners.torch.weights import int4
from asyncspec.runners.torch.weights.quantization import WIDENED
from asyncspec.types.errors import UnsupportedError

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")


def load(checkpoint: Checkpoint, hf_config: Any, options: dict[str, Any], pack_on: torch.device | None) -> Any:
    """The result of `from_pretrained` with these options, or None if our readers cannot take the files after all."""
    paths = checkpoint.weight_files()
    with open_files(paths, checkpoint.name) as stored, ExitStack() as stack:
        found = dict(stored)
        try:
            if not paths:
                raise UnsupportedError("they are not in safetensors files")
            converter(checkpoint.quantization)(found)
        except (UnsupportedError, ValueError) as error:
            logger.warning("The weights of %s are left to transformers: %s.", checkpoint.name, error)
            return None

        outline = _outline(hf_config)
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        weights = {name: file.get_slice(name) for file in files for name in file.keys() if name in found}  # noqa: SIM118
        weights |= {name: _Widening(tensor) for name, tensor in found.items() if tensor is not stored.get(name)}
        packed = _packable(outline, found) if pack_on else {}
        for name in packed.values():
            weights[name] = torch.full((), torch.nan, dtype=options["dtype"], device=pack_on).expand(found[name].shape)
        if pack_on and not packed:
            logger.warning(WIDENED, "the kernel takes no experts, and only groups that are a multiple of 32")
        with transformers_internals.reserving_no_memory():
            loaded = type(outline).from_pretrained(None, config=outline.config, state_dict=weights, **options)
        _pack(loaded[0], {module: found[name] for module, name in packed.items()})
        return loaded


class _Widening:
    """Stands where transformers expects a slice of a safetensors file."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensor = self._tensor
        if isinstance(tensor.dtype, Encoding):
            whole = _groups(tensor, _CPU).widened()
        else:
            whole = torch.from_numpy(tensor.floats(0, tensor.rows))
        return whole if index is ... else whole[index].clone()  # a rank's share must not keep the whole alive


def _groups(tensor: Tensor, device: torch.device) -> int4.Groups:
    levels, scales, zeros = (torch.from_numpy(part).to(device) for part in ungrouped(tensor))
    return int4.Groups(levels, scales, zeros, torch.tensor(tensor.order, device=device) if tensor.order else None)


def _outline(hf_config: Any) -> Any:
    """The model without quantization, and without weights."""
    hf_config = copy.deepcopy(hf_config)
    for each in hf_config, hf_config.get_text_config():
        vars(each).pop("quantization_config", None)
    build: Any = AutoModelForCausalLM.from_config
    with torch.device("meta"):
        return build(hf_config, attn_implementation=IMPLEMENTATION, trust_remote_code=False)


def _packable(model: Any, found: Tensors) -> dict[str, str]:
    """From a module's name to its weight's in the files. Experts are not among them, since transformers fuses those."""
    names, head = {short_name(name): name for name in found}, model.get_output_embeddings()
    packable = {}
    for place, module in model.named_modules():
        name = names.get(f"{short_name(place)}.weight")
        if name and type(module) is nn.Linear and module is not head:  # the head may be tied to the embeddings
            encoding = found[name].dtype
            if isinstance(encoding, Encoding) and int4.fits(encoding.layout.bits, module.out_features, encoding.size):
                packable[place] = name
    return packable


def _pack(model: Any, tensors: Tensors) -> None:
    """Replaces the placeholders of these modules, one at a time."""
    failures = []
    for place, tensor in tqdm(tensors.items(), desc="Packing weights", disable=None if tensors else True, leave=False):
        module = model.get_submodule(place)
        groups = _groups(tensor, module.weight.device)
        try:
            model.set_submodule(place, int4.Int4Linear(groups, module.bias))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            failures.append(f"{place}: {error}")
            module.weight = nn.Parameter(groups.widened().to(module.weight.dtype))
    if failures:
        logger.warning(WIDENED, f"the four-bit kernel failed its trial on {len(failures)} of them ({failures[0]})")
