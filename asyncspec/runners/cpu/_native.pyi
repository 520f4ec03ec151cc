from collections.abc import Sequence

from asyncspec.models.architecture import Architecture
from asyncspec.models.tensors import Tensor
from asyncspec.types.mask import Mask
from asyncspec.types.plan import Plan

def instruction_sets() -> list[str]:
    """The instruction sets that this CPU can run, fastest first."""

class Runner:
    def __init__(
        self, architecture: Architecture, dtype: str, tokenizer_size: int, instruction_set: str, threads: int, /
    ) -> None: ...
    def load_layer(self, index: int, tensors: dict[str, Tensor], /) -> None: ...
    def load_ends(self, tensors: dict[str, Tensor], /) -> None:
        """Loads what is outside the layers: the embedding, the final norm and, unless it is tied, the head."""
    def page_bytes(self) -> int: ...
    def allocate(self, pages: int, /) -> None: ...
    def forward(self, plan: Plan, /) -> None: ...
    def pick(self, masks: Sequence[Sequence[Mask | None]], /) -> list[list[tuple[int, float, list[tuple[int, float]]]]]:
        """A Logprob's fields for each pick of each run. Only the token is set unless logprobs were asked for."""
