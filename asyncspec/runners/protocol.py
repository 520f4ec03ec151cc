"""The boundary between the engine and a model: a plan goes in, token ids come out, and logits stay inside."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from asyncspec.events import Logprob
from asyncspec.mask import Mask

PAGE_SIZE = 16  # tokens


class Sampling(Struct, frozen=True):
    """The one sampler. In float32, and in this order:

    1. Add `logit_bias`.
    2. For tokens in the prompt or output, divide a positive logit by `repetition_penalty` and multiply a negative one.
    3. For tokens in the output, subtract `frequency_penalty * count + presence_penalty`.
    4. Drop tokens outside the row's mask or the tokenizer's vocabulary.
    5. At temperature 0, pick the largest. Otherwise divide by the temperature.
    6. Keep the `top_k` largest; of those, renormalised, the fewest largest whose mass reaches `top_p`, at least one;
       of those, the ones at least `min_p` times as likely as the first. Tokens that tie with a kept one are kept.
    7. Pick the largest `logit + gumbel(row.key, token)`; see decoding/noise.py.

    The lower id wins a tie for the pick.
    """

    temperature: float = 0.0
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None  # alternatives to report; None: no logprobs

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Row(Struct, frozen=True):
    """A position at which a token is picked."""

    key: int  # 64 bits that decide this position's noise
    forced: int | None = None  # the pick, if it is known; the row then needs logits only for logprobs


class Run(Struct, frozen=True):
    """Consecutive tokens of one sequence: a prefill chunk, a decode, or either followed by a draft.

    Each of the last `len(rows)` tokens picks its successor. The `len(rows) - 1` tokens that follow the first of
    them are the draft, and count as output for the penalties of later rows.
    """

    tokens: list[int]
    start: int  # the position of tokens[0]; earlier positions are already in the pages
    pages: list[int]  # exactly those that hold positions 0 to start + len(tokens) - 1
    rows: list[Row]
    sampling: Sampling
    prompt: list[int] = []  # these two only if sampling.penalised
    output: list[int] = []  # before the first row


Plan = list[Run]  # never empty; no two runs write to one page


class Picks(Struct, frozen=True):
    """A run's picks, up to and including the first that differs from the draft."""

    tokens: list[int]
    logprobs: list[Logprob]  # one for each token, or empty if none were asked for


class RunnerInfo(Struct, frozen=True):
    name: str  # "native" or "torch"
    hardware: str  # such as "avx2, 8 threads"
    precision: str  # such as "int8"
    max_positions: int  # the model's context length
    page_bytes: int  # of keys and values, over all layers
    on_gpu: bool = False


class Runner(Protocol):
    """One thread at a time calls it. After a call raises, the next `forward` starts afresh."""

    @property
    def info(self) -> RunnerInfo: ...

    @property
    def healthy(self) -> bool:
        """False once no step can succeed again, as after the loss of a rank. Any thread may ask, at any time."""

    def cache_bytes(self) -> int:
        """The memory that pages may take, now that the weights are loaded."""

    def allocate(self, pages: int) -> None:
        """Creates pages 0 to `pages - 1` and warms up. Called once, before any step."""

    def forward(self, plan: Plan) -> None:
        """Starts the forward pass, which writes the runs' keys and values. It may return before that has ended."""

    def pick(self, masks: Sequence[Sequence[Mask | None]]) -> list[Picks]:
        """Finishes the step, given a mask or None for each row of each run. Masks span the tokenizer's vocabulary."""

    def close(self) -> None:
        """Ends the runner's threads and frees its memory."""
