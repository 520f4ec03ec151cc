"""A step as plain data: the plan that goes into a runner, and the picks that come out."""

from msgspec import Struct

from asyncspec.types.events import Logprob

PAGE_SIZE = 16  # tokens
LIKELIEST = 4  # tokens that a row tells the drafters of

Likeliest = list[tuple[int, float]]  # with their probabilities, likeliest first


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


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
    logprob_tokens: list[int] = []  # if any, `logprobs` counts them, and they are the alternatives, in this order

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Row(Struct, frozen=True, gc=False):
    """A position at which a token is picked."""

    key: int  # 64 bits that decide this position's noise
    forced: int | None = None  # the pick, if it is known; the row then needs logits only for logprobs


class StateUse(Struct, frozen=True, gc=False):
    """What a run does with the state of the recurrent layers. A state at position p has taken in the tokens before p.

    A live state stands at a position that is final. Its log has the small inputs of the rows that were run beyond
    that. A run takes in the logged rows from `since` to its own start, and then its own. So a rejected guess is a row
    of the log that is never taken in.
    """

    live: int  # which live state; no other run of the plan has it
    since: int  # where that stands. At 0 it is all zeros, whatever it holds
    # Where it is left: from `since` to the run's end. The rows beyond, at most `EngineConfig.log_rows`, are in the log
    # afterwards, be they this run's or ones that it found there.
    until: int
    source: int | None = None  # a saved state to begin with instead, which stands at `since`, the run's start
    # Copies to make on the way, as (position, saved state), in rising order. A position is on a page's boundary, after
    # `since` and not after `until`. No other run of the plan reads or writes these saved states.
    saves: tuple[tuple[int, int], ...] = ()


class Run(Struct, frozen=True, gc=False):
    """Consecutive tokens of one sequence: a prefill chunk, a decode, or either followed by a draft.

    Each of the last `len(rows)` tokens picks its successor. The `len(rows) - 1` tokens that follow the first of
    them are the draft, and count as output for the penalties of later rows.

    The runner remembers the pages, prompt and output of each seat, so that a run brings only what has changed.
    """

    # For a runner that chains, ~i stands for the pick of run i of the previous plan, here and at the end of `output`.
    tokens: list[int]
    start: int  # the position of tokens[0]; earlier positions are already in the pages
    pages: list[int]  # with the kept ones before them, exactly those that hold positions 0 to start + len(tokens) - 1
    rows: list[Row]
    sampling: Sampling
    # These two only if sampling.penalised and there are rows.
    prompt: list[int] = []  # only if no output is kept
    output: list[int] = []  # after what is kept, and before the first row
    # Only for a runner with a window. These end where `pages` does, and reach back at least to the first position that
    # tokens[0] sees, which is start + 1 - window.
    window_pages: list[int] = []
    seat: int | None = None  # a small number, which no other run of the plan has. None keeps nothing, and may clear any
    kept_pages: int = 0  # how many of the seat's pages, and of its tokens of output, still hold
    kept_output: int = 0
    state: StateUse | None = None  # given if, and only if, the runner has states
    teaches: bool = False  # whether its picks come with each row's likeliest tokens


Plan = list[Run]  # never empty; no two runs write to one page


class Picks(Struct, frozen=True, gc=False):
    """A run's picks, up to and including the first that differs from the draft."""

    tokens: list[int]
    logprobs: list[Logprob]  # one for each token, or empty if none were asked for
    # For each row of a run that teaches, also after a wrong guess, and empty where a row got no logits. They are the
    # model's own, before bias, penalties and temperature. A runner may leave out tokens that the mask does.
    likeliest: list[Likeliest] = []
