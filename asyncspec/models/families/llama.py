"""Llama, and the many models that share its config, such as SmolLM2."""

from asyncspec.models.families.decoder import Decoder


class Llama(Decoder, kw_only=True):
    attention_bias: bool | None = False
    mlp_bias: bool | None = False

    def has_bias(self, part: str) -> bool | None:
        return self.mlp_bias if part == "mlp" else self.attention_bias
