"""What comes out of the engine. Everything here is serialisable, and every transport renders it."""

from typing import Literal

from msgspec import Struct, field

from asyncspec.types.guide import Steering

Source = Literal["forced", "suffix", "prediction", "draft_model", "sampled"]


class Logprob(Struct, frozen=True, omit_defaults=True):
    """The model's own log-probabilities at one position, before bias, penalties, mask and temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # likeliest first; the lower id wins a tie
    ranked: bool = True  # False: `top` has the request's logprob_token_ids instead


class Speculation(Struct):
    """Counts of verified guesses, by their source."""

    steps: int = 0  # steps that verified a draft
    drafted: dict[Source, int] = {}
    accepted: dict[Source, int] = {}

    def record(self, sources: list[Source], accepted: int) -> None:
        """Counts one verified draft, of which the first `accepted` guesses were committed."""
        self.steps += 1
        for counts, counted in (self.drafted, sources), (self.accepted, sources[:accepted]):
            for source in counted:
                counts[source] = counts.get(source, 0) + 1

    def add(self, other: "Speculation") -> None:
        self.steps += other.steps
        for mine, theirs in (self.drafted, other.drafted), (self.accepted, other.accepted):
            for source, count in theirs.items():
                mine[source] = mine.get(source, 0) + count


REPETITION = "repetition_detected"


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length"]
    stop_reason: str | int | None  # the stop string, the stop token id or "budget"; with "length", perhaps REPETITION
    completion_tokens: int
    cached_tokens: int  # of the prompt, found in the prefix cache
    speculation: Speculation


class Event(Struct, frozen=True):
    """What one step committed to one choice. A choice's last event has `finish`."""

    index: int
    tokens: list[int]  # a final stop token included
    text: str  # whole characters; text that may begin a stop string is held for a later event
    sources: list[Source]  # one for each token
    rejected: int  # guesses that were verified and not committed
    logprobs: list[Logprob] | None = None  # one for each token, if asked for
    prompt_logprobs: list[Logprob] | None = None  # on a choice's first event, for the prompt after its first token
    finish: Finish | None = None
    steered: tuple[Steering, ...] = ()  # a reply that moves to another replica may say some again


class Stats(Struct):
    """The engine's gauges, and its totals since it started."""

    running: int = 0
    waiting: int = 0
    pages_used: int = 0  # by live sequences; cached pages count as free
    pages_total: int = 0
    draft_length: float = 0.0  # recent mean of guesses per sequence and step
    steps: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    preemptions: int = 0
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    speculation: Speculation = field(default_factory=Speculation)
    page_bytes: int = 0  # these two are held by sequences or in the prefix cache, of the model and not a draft model
    state_bytes: int = 0
