"""Qwen2 and Qwen2.5: biased queries, keys and values, and an optional window in the later layers."""

from asyncspec.models.families.decoder import Count, Decoder, LayerTypes, Positions, Window


class Qwen2(Decoder, kw_only=True):
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Positions = 32768
    attention_bias: bool | None = False  # some configs state it, but the biases are there regardless
    use_sliding_window: bool | None = False
    sliding_window: Window = 4096
    max_window_layers: int = 28
    layer_types: LayerTypes = None

    def has_bias(self, part: str) -> bool | None:
        return part == "qkv"

    def window(self, index: int) -> int | None:
        slides = self.slides(index, self.layer_types, index >= self.max_window_layers)
        return self.sliding_window if slides and self.use_sliding_window else None
