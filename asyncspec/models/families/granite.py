"""Granite: a Llama with four constant multipliers."""

from msgspec.structs import replace

from asyncspec.models.architecture import Architecture, Mlp, SelfAttention
from asyncspec.models.families.llama import Llama
from asyncspec.models.rope import Positive


class Granite(Llama, kw_only=True):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def describe(self) -> Architecture:
        plain = super().describe()
        embedding = replace(plain.embedding, scale=self.embedding_multiplier)
        return replace(plain, embedding=embedding, head=replace(plain.head, scale=1 / self.logits_scaling))

    def attention(self, index: int, name: str) -> SelfAttention:
        plain = super().attention(index, name)
        output = replace(plain.output, scale=self.residual_multiplier)
        return replace(plain, scale=self.attention_multiplier, output=output)

    def mlp(self, module: str, size: int) -> Mlp:
        return self.scaled(super().mlp(module, size))

    def scaled(self, mlp: Mlp) -> Mlp:
        return replace(mlp, down=replace(mlp.down, scale=self.residual_multiplier))
