from collections.abc import Callable, Sequence

from asyncspec.models.architecture import Architecture
from asyncspec.models.tensor import Bytes
from asyncspec.runners.cpu.weights import Weights
from asyncspec.types.mask import Mask
from asyncspec.types.plan import Likeliest, Plan

def instruction_sets() -> list[str]:
    """The instruction sets that this CPU can run, fastest first."""

class Runner:
    likeliest: list[list[Likeliest]]  # of the last picks, for each run

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        fills: bool,
        narrow_cache: bool,
        tokenizer_size: int,
        instruction_set: str,
        threads: int,
        on_layer: Callable[[], object],
        /,
    ) -> None:
        """Reads and packs the weights. Unless it `fills` them, the caller must write the `matrices`."""
    def matrices(self) -> list[Bytes]:
        """The memory of the packed weights."""
    def page_bytes(self) -> int: ...
    def window_page_bytes(self) -> int: ...
    def state_bytes(self) -> int: ...
    def log_row_bytes(self) -> int: ...
    def allocate(
        self, pages: int, window_pages: int, live_states: int, saved_states: int, log_rows: int, /
    ) -> None: ...
    def forward(self, plan: Plan, /) -> None: ...
    def pick(self, masks: Sequence[Sequence[Mask | None]], /) -> list[list[tuple[int, float, list[tuple[int, float]]]]]:
        """A Logprob's fields for each pick of each run. Only the token is set unless logprobs were asked for."""
