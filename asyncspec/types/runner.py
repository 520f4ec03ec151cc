"""The boundary between the engine and a model: a plan goes in, token ids come out, and logits stay inside."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from asyncspec.types.mask import Mask
from asyncspec.types.plan import Picks, Plan


class RunnerInfo(Struct, frozen=True):
    name: str  # "native" or "torch"
    hardware: str  # such as "avx2, 8 threads"
    precision: str  # such as "int8"
    max_positions: int  # the model's context length
    page_bytes: int  # of keys and values, over all layers but those that use window pages
    on_gpu: bool = False
    # With a window, the layers that see no more than that many positions, a token's own included, keep their keys and
    # values on window pages. These are numbered apart from the others, and are not needed once the window has passed.
    window: int | None = None
    window_page_bytes: int = 0
    # Recurrent layers have no keys and values. A sequence has one state for all of them instead; see StateUse.
    state_bytes: int = 0  # never with a window
    log_bytes: int = 0  # that a live state takes beyond those
    weight_bytes: int = 0
    reason: str = ""  # why the model is on the torch runner, as a clause
    queues: bool = False  # `forward` returns at once
    chains: bool = False  # so does `pick`, and the next `forward` may come before the picks are read


class Runner(Protocol):
    """One thread at a time calls it. After a call raises, the next `forward` starts afresh."""

    @property
    def info(self) -> RunnerInfo: ...

    @property
    def healthy(self) -> bool:
        """False once no step can succeed again, as after the loss of a rank. Any thread may ask, at any time."""

    def cache_bytes(self) -> int:
        """The memory that pages and states may take, now that the weights are loaded."""

    def allocate(self, pages: int, window_pages: int = 0, live_states: int = 0, saved_states: int = 0) -> None:
        """Creates the pages and states, each kind numbered from 0, and warms up. Called once, before any step."""

    def forward(self, plan: Plan) -> None:
        """Starts the forward pass, which writes the runs' keys and values."""

    def pick(self, masks: Sequence[Sequence[Mask | None]]) -> Callable[[], list[Picks]]:
        """Ends the step, given a mask or None for each row of each run. Masks span the tokenizer's vocabulary.

        Returns what waits for the picks, which must be called before the next `pick`.
        """

    def abort(self, reason: str) -> None:
        """Makes a step that has hung raise, if it can. Another thread calls it, and no step follows."""

    def close(self) -> None:
        """Ends the runner's threads and frees its memory."""
