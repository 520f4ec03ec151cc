"""A model's forward pass: ours if the model has a common structure and passes a trial, and otherwise transformers'."""

import logging
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from asyncspec.runners.torch.attention import Backend, Layer, PagedPass, Pages, call_model
from asyncspec.runners.torch.flashinfer.trials import proven_operators
from asyncspec.runners.torch.fused.decoder import Decoder
from asyncspec.runners.torch.fused.structure import read_decoder
from asyncspec.runners.torch.fused.trial import largest_error
from asyncspec.runners.torch.head import find_head, head_input
from asyncspec.runners.torch.operators import PLAIN
from asyncspec.runners.torch.recurrent.modules import Mix, mixing
from asyncspec.runners.torch.trials import tolerance
from asyncspec.runners.torch.tuning import optimize_modules
from asyncspec.types.errors import UnsupportedError

logger = logging.getLogger(__name__)


class Inputs(Struct, frozen=True):
    """One step's. The tensors have an entry for each token."""

    backend: Backend
    mix: Mix | None  # for recurrent layers
    tokens: Tensor
    positions: Tensor
    slots: Tensor


class Forward:
    def __init__(self, model: Any, layers: list[Layer], max_positions: int, *, flashinfer: bool, sharded: bool) -> None:
        """Changes the model's modules. If it is `sharded`, every rank must make the same calls."""
        self.cache: list[Pages] = []
        self.head = find_head(model)
        self._model, self._layers = model, layers
        self._decoder: Decoder | None = None
        try:
            self._decoder = self._fuse(max_positions, flashinfer, sharded)
        except UnsupportedError as obstacle:
            logger.info("The forward pass is transformers' own, and is not fused, because %s.", obstacle)
        optimize_modules(model)

    def hidden(self, inputs: Inputs) -> Tensor:
        """The head's input for every token. Only for a model with a `head`."""
        assert self.head
        if self._decoder:
            return self._decoder(inputs.tokens, inputs.positions, self._attend(inputs))
        with mixing(inputs.mix):
            return head_input(self._model, self.head, inputs.tokens, inputs.positions, self._attend(inputs))

    def logits(self, inputs: Inputs, scored: Tensor) -> Tensor:
        if self.head and self._decoder:
            return self.head(self.hidden(inputs).index_select(0, scored))
        with mixing(inputs.mix):
            return call_model(self._model, inputs.tokens, inputs.positions, scored, self._attend(inputs))

    def close(self) -> None:
        self._model = self._decoder = self.head = None
        self.cache = []

    def _attend(self, inputs: Inputs) -> PagedPass:
        operators = self._decoder.operators if self._decoder else PLAIN
        write = operators.cache_write(inputs.slots, len(self.cache[0].keys))
        return PagedPass(inputs.backend, self._layers, self.cache, write)

    def _fuse(self, max_positions: int, flashinfer: bool, sharded: bool) -> Decoder:
        model = self._model
        if not self.head:
            raise UnsupportedError("its head cannot be run apart from its layers")
        try:
            decoder = read_decoder(model, self._layers)
            if flashinfer:
                decoder = replace(decoder, operators=proven_operators(decoder))
            error = largest_error(decoder, model, self.head, max_positions)
        except UnsupportedError:
            raise
        except Exception as failure:  # modules with the usual names may still take or give anything
            raise UnsupportedError(f"ours failed in a trial ({type(failure).__name__}: {failure})") from None
        if sharded:  # each rank has compared its own heads
            torch.distributed.all_reduce(error, torch.distributed.ReduceOp.MAX)
        if error > tolerance(model.dtype):
            raise UnsupportedError(f"ours differed from it in a trial, by {float(error):.2%}")
        decoder.join_projections()
        return decoder
