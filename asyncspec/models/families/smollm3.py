"""SmolLM3: a Llama in which some layers have no rotary embedding."""

from asyncspec.models.architecture import Rope
from asyncspec.models.families.decoder import Count, LayerTypes, Positions, Window
from asyncspec.models.families.llama import Llama
from asyncspec.models.rope import Positive
from asyncspec.types.errors import UnsupportedError


class SmolLM3(Llama, kw_only=True):
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Positions = 32768
    rope_theta: Positive = 2e6
    tie_word_embeddings: bool | None = True
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer that has the embedding
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool | None = False
    sliding_window: Window = None
    layer_types: LayerTypes = None

    def rope(self, index: int, head_dim: int) -> Rope | None:
        return super().rope(index, head_dim) if self._rotates(index) else None

    def window(self, index: int) -> int | None:
        by_default = bool(self.use_sliding_window) and not self._rotates(index)
        return self.sliding_window if self.slides(index, self.layer_types, by_default) else None

    def _rotates(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise UnsupportedError.lacking(f"no_rope_layers for only {len(self.no_rope_layers)} layers")
        return bool(self.no_rope_layers[index])
