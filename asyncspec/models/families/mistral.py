"""Mistral: a sliding window, in every layer unless the config lists them."""

from asyncspec.models.families.decoder import Count, Decoder, LayerTypes, Positions, Window


class Mistral(Decoder, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Positions = 131072
    sliding_window: Window = 4096
    layer_types: LayerTypes = None

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.slides(index, self.layer_types, True) else None
