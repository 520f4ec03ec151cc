"""The fused pass. It holds the modules and weights of transformers' model, and calls them in its own way."""

from collections.abc import Callable

import torch
from msgspec import Struct
from torch import Tensor, nn

from asyncspec.runners.torch.attention import Attend, Layer
from asyncspec.runners.torch.fused.projections import Projections
from asyncspec.runners.torch.operators import PLAIN, Norm, Operators, Rotate


class Rope(Struct, frozen=True, eq=False):
    frequencies: Tensor  # float32 [pairs], in radians for each position
    scale: float

    def prepare(self, positions: Tensor, operators: Operators, dtype: torch.dtype) -> Rotate:
        angles = torch.outer(positions, self.frequencies)
        cos, sin = angles.cos(), angles.sin()
        if self.scale != 1:
            cos, sin = cos * self.scale, sin * self.scale
        return operators.rope(cos, sin, dtype)


class Step(Struct, frozen=True):
    """What the blocks of one pass share."""

    operators: Operators
    rotations: dict[Rope, Rotate]
    attend: Attend


class Attention(Struct, frozen=True):
    module: nn.Module
    layer: Layer
    qkv: Projections
    query_norm: Norm | None  # these two are over each head
    key_norm: Norm | None
    rope: Rope | None
    output: Callable[[Tensor], Tensor]

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        layer = self.layer
        heads = self.qkv(hidden).view(len(hidden), -1, layer.key_size)
        query, key, value = heads.split_with_sizes([layer.heads, layer.kv_heads, layer.kv_heads], 1)
        if self.query_norm and self.key_norm:
            query, key = step.operators.norm(query, self.query_norm), step.operators.norm(key, self.key_norm)
        if self.rope:
            step.rotations[self.rope](query, key)
        return self.output(step.attend(self.module, query, key, value, {}).flatten(1))


class Gated(Struct, frozen=True):
    """The usual feed-forward part."""

    gate_up: Projections
    activation: str
    down: Callable[[Tensor], Tensor]

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        return self.down(step.operators.activation(self.gate_up(hidden), self.activation))


class Unfused(Struct, frozen=True):
    """Any other feed-forward part, such as a mixture's experts, in transformers' code."""

    module: nn.Module

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        output = self.module(hidden[None])
        batch: Tensor = output[0] if isinstance(output, tuple) else output  # some add the router's logits
        return batch[0]


class Branch(Struct, frozen=True):
    """Half of a block. It reads the norm of the residual stream, and gives what is to be added to the stream."""

    norm: Norm
    part: Attention | Gated | Unfused
    output_norm: Norm | None
    scale: float

    def __call__(self, normed: Tensor, step: Step) -> Tensor:
        output = self.part(normed, step)
        if self.output_norm:
            output = step.operators.norm(output, self.output_norm)
        return output if self.scale == 1 else output.mul_(self.scale)


class Decoder(Struct, frozen=True):
    embedding: Callable[[Tensor], Tensor]
    embedding_scale: float
    branches: list[Branch]
    final_norm: Norm
    ropes: list[Rope]
    operators: Operators = PLAIN

    def __call__(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The head's input, [tokens, hidden size]. Each branch's sum is made by the operator of the next norm."""
        operators, stream = self.operators, self.embed(tokens)
        step = self.begin(positions, stream.dtype, attend)
        first, *others = self.branches
        output = first(operators.norm(stream, first.norm), step)
        for branch in others:
            output = branch(operators.add_norm(output, stream, branch.norm), step)
        return operators.add_norm(output, stream, self.final_norm)

    def embed(self, tokens: Tensor) -> Tensor:
        stream = self.embedding(tokens)
        return stream if self.embedding_scale == 1 else stream.mul_(self.embedding_scale)

    def begin(self, positions: Tensor, dtype: torch.dtype, attend: Attend) -> Step:
        return Step(
            self.operators, {rope: rope.prepare(positions, self.operators, dtype) for rope in self.ropes}, attend
        )

    def join_projections(self) -> None:
        """After this, transformers' own forward pass no longer works."""
        dtype = self.final_norm.weight.dtype
        for branch in self.branches:
            if not isinstance(part := branch.part, Unfused):
                (part.qkv if isinstance(part, Attention) else part.gate_up).join(dtype)
                torch.cuda.empty_cache()  # the freed blocks are too small for the next joined weight
