"""The variants of the rotary embedding, each as a table of frequencies and a scale."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from asyncspec.models.architecture import Rope
from asyncspec.types.errors import UnsupportedError

Positive = Annotated[float, Meta(gt=0, lt=1e30)]
_Floats = NDArray[np.floating]  # float32, rounded where transformers rounds, since a position multiplies any error


class RopeSettings(Struct, frozen=True):
    """A config's `rope_parameters`."""

    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1)]
    max_position_embeddings: int
    original_max_position_embeddings: Annotated[float, Meta(gt=1)]
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive | None = None
    attention_factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Annotated[float, Meta(ge=0)] | None = None
    mscale_all_dim: Annotated[float, Meta(ge=0)] | None = None
    truncate: bool = True
    short_factor: list[Positive] = []
    long_factor: list[Positive] = []

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    def positions(self, wanted: int | None) -> int:
        """The model's context, given the one that the user wants."""
        stated, original = self.max_position_embeddings, int(self.original_max_position_embeddings)
        if self.rope_type == "longrope" and not self._is_long(wanted):
            return min(stated, original)
        if self.rope_type == "yarn":  # people add YaRN to a config, and leave max_position_embeddings as it was
            return max(stated, min(wanted or 0, int(original * self.stretch)))
        return stated

    def rope(self, head_dim: int, wanted: int | None) -> Rope:
        dims = int(head_dim * self.partial_rotary_factor)
        if self.rope_type == "proportional":  # the slowest pairs of a whole head's table stand still
            turning = self._frequencies(head_dim) / np.float32(self.factor or 1)
            return Rope([*turning[: dims // 2].tolist(), *[0.0] * (head_dim // 2 - dims // 2)])
        if dims % 2 or not dims:
            raise UnsupportedError.lacking(f"partial_rotary_factor {self.partial_rotary_factor} of {head_dim}")
        plain = self._frequencies(dims)
        factor, low, high = self.factor, self.low_freq_factor, self.high_freq_factor
        factors = self.long_factor if self._is_long(wanted) else self.short_factor
        if self.rope_type == "default":
            return Rope(plain.tolist())
        if self.rope_type == "linear" and factor:
            return Rope((plain / factor).tolist())
        if self.rope_type == "llama3" and factor and low and high and low < high:
            turns = plain * self.original_max_position_embeddings / (2 * math.pi)
            return Rope(_blend(plain, factor, kept=(turns - low) / (high - low)))
        if self.rope_type == "yarn":
            return self._yarn(plain)
        if self.rope_type == "longrope" and len(factors) == len(plain):
            scale = math.sqrt(1 + math.log(max(1, self.stretch), self.original_max_position_embeddings))
            return Rope((plain / np.array(factors, np.float32)).tolist(), self.attention_factor or scale)
        detail = " without its factors" if self.rope_type in ("linear", "llama3", "longrope") else ""
        raise UnsupportedError.lacking(f"rope_type {self.rope_type!r}{detail}")

    def _is_long(self, wanted: int | None) -> bool:
        """transformers switches LongRoPE's factors when a sequence grows long, which would void its cached keys.

        So the context that the user wants fixes one set for the whole run.
        """
        return (wanted or 0) > self.original_max_position_embeddings

    def _frequencies(self, dims: int) -> _Floats:
        exponents = np.arange(0, dims, 2, dtype=np.float32) / dims
        return 1 / np.array([self.rope_theta ** float(exponent) for exponent in exponents], np.float32)

    def _yarn(self, plain: _Floats) -> Rope:
        def pair_that_makes(turns: float) -> float:
            """In the original context."""
            return len(plain) * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), self.rope_theta)

        def magnitude(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(1, self.stretch))

        first, last = pair_that_makes(self.beta_fast or 32), pair_that_makes(self.beta_slow or 1)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * len(plain) - 1)
        kept = 1 - (np.arange(len(plain), dtype=np.float32) - first) / (last - first or 0.001)
        scale = magnitude(1)
        if self.mscale and self.mscale_all_dim:
            scale = magnitude(self.mscale) / magnitude(self.mscale_all_dim)
        return Rope(_blend(plain, self.stretch, kept), self.attention_factor or scale)


def _blend(plain: _Floats, factor: float, kept: _Floats) -> list[float]:
    """Each frequency, slowed by the factor where `kept` is 0, and as it was where it is 1."""
    kept = np.clip(kept, 0, 1)
    frequencies: list[float] = (plain / factor * (1 - kept) + plain * kept).tolist()
    return frequencies
