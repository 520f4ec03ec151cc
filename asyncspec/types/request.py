"""What goes into the engine. Everything here is serialisable, and checked when it is built."""

import math
from typing import Literal

from msgspec import Struct

from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import RequestError

MAX_LOGPROBS = 1024  # alternatives at one position; the engine's max_logprobs is a lower limit
# Inclusive bounds on the numeric fields of SamplingParams.
_RANGES: dict[str, tuple[float, float]] = {
    "n": (1, 128),
    "seed": (-(2**63), 2**64 - 1),
    "temperature": (0, 100),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_BAD_WORDS, MAX_BAD_CHARACTERS = 1024, 16384
MAX_PATTERN_SIZE = 1024
MAX_LOGPROB_TOKENS = 128


class RepetitionDetection(Struct, frozen=True, forbid_unknown_fields=True):
    """Ends a reply once a pattern of tokens stands `min_count` times in a row."""

    max_pattern_size: int = 0  # 0: off
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        ordered = 0 <= self.min_pattern_size <= self.max_pattern_size <= MAX_PATTERN_SIZE
        if not ordered or (self.max_pattern_size and not 2 <= self.min_count < 2**31):
            sizes = f"0 <= min_pattern_size <= max_pattern_size <= {MAX_PATTERN_SIZE}"
            raise RequestError(f"repetition_detection needs {sizes}, and a min_count from 2.", "repetition_detection")


class SamplingParams(Struct, kw_only=True):
    """How to pick tokens and when to stop. Names and defaults are vLLM's."""

    n: int = 1
    seed: int | None = None  # None: a random one, which the reply reports
    temperature: float = 1.0
    top_k: int = 0  # 0 or -1: off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None

    max_tokens: int | None = 16  # None: until the context ends
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    repetition_detection: RepetitionDetection | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    logprobs: int | None = None  # how many alternatives to report beside each token
    logprob_token_ids: list[int] | None = None  # the alternatives, in place of the likeliest
    prompt_logprobs: int | None = None
    structured_outputs: Constraint | None = None
    speculation: Literal["auto", "off"] = "auto"

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise RequestError(f"{name} must be {bounds}, not {value}.", name)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens must not exceed max_tokens.", "min_tokens")
        if not all(-100 <= bias <= 100 for bias in (self.logit_bias or {}).values()):
            raise RequestError("Each logit_bias must be between -100 and 100.", "logit_bias")
        stops = self.stop_strings
        if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            raise RequestError(f"stop takes up to {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters.", "stop")
        words = self.bad_words or []
        if (
            len(words) > MAX_BAD_WORDS
            or sum(map(len, words)) > MAX_BAD_CHARACTERS
            or any(not word.strip() for word in words)
        ):
            message = (
                f"bad_words takes up to {MAX_BAD_WORDS} words, none blank, of {MAX_BAD_CHARACTERS} characters in all."
            )
            raise RequestError(message, "bad_words")
        if self.logprob_token_ids is not None and len(self.logprob_token_ids) > MAX_LOGPROB_TOKENS:
            raise RequestError(f"logprob_token_ids takes up to {MAX_LOGPROB_TOKENS} ids.", "logprob_token_ids")

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]


class Request(Struct, frozen=True):
    prompt: list[int]
    params: SamplingParams
    prediction: list[int] = []  # the client's own draft of the reply
    cache_salt: str = ""  # requests share cached pages and suffixes only within one salt
    committed: list[list[int]] = []  # for each choice, output to continue from; events carry only what follows it
    priority: int = 0  # the least goes first, if the scheduling policy is "priority"
    group: str = ""  # requests of one group are one client's request: they have one share, priority and prediction
