"""One reply as it is written: what its next pick may be, and the one function that commits a token to it."""

from typing import Literal

from msgspec.structs import replace

from asyncspec.decoding.detokenizer import Detokenizer
from asyncspec.decoding.noise import choice_key, row_key
from asyncspec.decoding.repetition import Repetition
from asyncspec.decoding.rules import Rules, check_request, make_group
from asyncspec.decoding.trail import Trail
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.scheduling.sequence import Group, Sequence
from asyncspec.types.errors import GuideError, RequestError
from asyncspec.types.events import REPETITION, Event, Finish, Logprob, Source, Speculation
from asyncspec.types.guide import CompiledGuide, Guide, Steering
from asyncspec.types.plan import Row
from asyncspec.types.request import Request

MAX_STEERED = 1000  # values that one choice reports


class Choice(Sequence):
    def __init__(self, rules: Rules, index: int) -> None:
        request = rules.request
        super().__init__(list(request.prompt), request.cache_salt, rules.group)
        self.preamble = rules.preamble
        self.rules = rules
        self.index = index
        self.speculation = Speculation()
        self.reported = False  # whether it has had an event
        self.finish_reason: Literal["stop", "length"] | None = None
        self.stop_reason: str | int | None = None
        self.prompt_logprobs = None if request.params.prompt_logprobs is None else rules.prompt_logprobs
        self._key = choice_key(rules.seed, index)
        self._detokenizer = Detokenizer(request.params.stop_strings)
        self._trail = Trail(request.params.stop_strings) if rules.guide and rules.has_stops else None
        detection = request.params.repetition_detection
        self._repetition = Repetition(detection) if detection and detection.max_pattern_size else None
        self._steered: list[Steering] = []  # since the last event
        self._noted: set[Steering] = set()
        self._cut_by_budget = False
        self._note(rules.start)
        self._move(rules.start)

    @property
    def written(self) -> int:
        """Tokens of output."""
        return len(self.tokens) - self.prompt_length

    @property
    def scoring_prompt(self) -> bool:
        """Whether prompt tokens still lack their logprobs. They get them in steps of their own, before any pick."""
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length - 1

    @property
    def shared_work(self) -> Rules | None:
        return self.rules if self.scoring_prompt else None

    @property
    def reusable(self) -> int:
        return len(self.prompt_logprobs or ()) if self.scoring_prompt else super().reusable

    @property
    def runnable(self) -> int:
        return self.prompt_length - 1 - self.computed if self.scoring_prompt else self.pending

    def row(self, slot: int, forced: int | None) -> Row:
        """The row that picks the token `slot` places ahead."""
        return Row(row_key(self._key, len(self.tokens) - self.prompt_length + slot), forced)

    def score_prompt(self, logprobs: list[Logprob]) -> None:
        """Takes the logprobs of the prompt tokens that follow the computed ones."""
        if logprobs and self.prompt_logprobs is not None:
            self.prompt_logprobs[self.computed : self.computed + len(logprobs)] = logprobs

    def resume(self, tokens: list[int]) -> None:
        """Commits output that was produced elsewhere. Its text has been delivered already."""
        for position, token in enumerate(tokens):
            guide = self.guide
            if not self.finish_reason and (guide.allows(token) if self.forced is None else token == self.forced):
                ahead = guide if token in self.rules.eos_ids else guide.after(token)
                if not ahead.retry:
                    self._take(token, guide)
                    self._note(ahead)
                    self._move(ahead)
            if self.written == position:
                raise GuideError(f"The reply cannot have token {token} at position {position}.")
        self._detokenizer.release(final=bool(self.finish_reason))

    def commit(self, tokens: list[int], guides: list[Guide]) -> None:
        """Takes tokens one at a time, until the reply finishes. `guides` are the positions after all but the last."""
        ahead = self.guide
        for index, token in enumerate(tokens):
            guide = ahead
            if index + 1 < len(tokens):
                ahead = guides[index]
            elif token not in self.rules.eos_ids:
                ahead = guide.after(token)
            if ahead.retry:  # the token is taken back, and this position is picked again
                self._note(ahead.retry)
                self._move(ahead.retry)
                return
            self._take(token, guide)
            if ahead.steered:
                self._note(ahead)
            if self.finish_reason:
                return
        self._move(ahead)
        # The end of a finished value needs no step of its own.
        if self.forced in self.rules.eos_ids and self.rules.sampling.logprobs is None:
            self._take(self.forced, self.guide)

    def event(self, sources: list[Source], rejected: int, logprobs: list[Logprob]) -> Event:
        """Reports the latest `len(sources)` tokens."""
        prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        steered, self._steered = self._steered, []
        self.reported = True
        if logprobs and self.rules.sampling.logprob_tokens:
            logprobs = [replace(entry, ranked=False) for entry in logprobs]
        return Event(
            self.index,
            self.tokens[len(self.tokens) - len(sources) :],
            self._detokenizer.release(final=bool(self.finish_reason)),
            sources,
            rejected,
            None if self.rules.sampling.logprobs is None else logprobs[: len(sources)],
            prompt_logprobs,
            self.finish_reason and self._finish(self.finish_reason),
            tuple(steered),
        )

    def _finish(self, reason: Literal["stop", "length"]) -> Finish:
        cached = min(self.cached_tokens, self.prompt_length)
        return Finish(reason, self.stop_reason, self.written, cached, self.speculation)

    def _note(self, guide: Guide) -> None:
        for steering in guide.steered:
            if steering not in self._noted and len(self._noted) < MAX_STEERED:
                self._noted.add(steering)
                self._steered.append(replace(steering, choice=self.index))
            self._cut_by_budget |= steering.cause == "budget"

    def _move(self, guide: Guide) -> None:
        self.guide, self.forced = guide, guide.forced()

    def _take(self, token: int, guide: Guide) -> None:
        self.tokens.append(token)
        rules = self.rules
        if rules.has_stops or token in rules.eos_ids:
            stopped, self.stop_reason = self._write(token, guide)
        else:
            stopped = False
            self._detokenizer.queued.append(rules.piece(token))
        if stopped or len(self.tokens) - self.prompt_length == rules.budget:
            self.finish_reason = "stop" if stopped else "length"
        elif self._repetition and self._repetition.add(token) and self.written >= rules.request.params.min_tokens:
            self.finish_reason, self.stop_reason = "length", REPETITION

    def _write(self, token: int, guide: Guide) -> tuple[bool, str | int | None]:
        """Adds the token's text. Returns whether the reply stops here, and why. A guided one stops only if valid."""
        rules, text = self.rules, self._detokenizer
        if token in rules.eos_ids and rules.ends_at_eos:
            if rules.guide:
                rules.guide.check(text.text())
            return True, "budget" if self._cut_by_budget else None

        keep_stop = rules.request.params.include_stop_str_in_output
        may_stop = self.written > rules.request.params.min_tokens
        before = text.held
        if self._trail:
            starts_at = None if text.mid_character else guide
            self._trail.add(starts_at, text.add(rules.piece(token)))
        else:
            text.add(rules.piece(token))
        if may_stop and token in rules.stop_ids and self._stop_at(text.held if keep_stop else before):
            return True, token
        for stop, start in text.stops() if may_stop else ():
            if self._stop_at(start + len(stop) * keep_stop):
                return True, stop
        return False, None

    def _stop_at(self, end: int) -> bool:
        text = self._detokenizer
        if self._trail and not self._trail.can_end_without(text.held - end):
            return False
        text.cut(end)
        if self.rules.guide:
            self.rules.guide.check(text.text())
        return True


def make_choices(
    request: Request, guide: CompiledGuide | None, tokenizer: Tokenizer, max_model_len: int, group: Group | None = None
) -> list[Choice]:
    """One for each of `n`, after any output that the request brings. Raises RequestError."""
    check_request(request, tokenizer, max_model_len)
    try:
        rules = Rules(request, group or make_group(request, tokenizer), guide, tokenizer, max_model_len)
        choices = [Choice(rules, index) for index in range(request.params.n)]
        for choice, tokens in zip(choices, request.committed, strict=False):
            choice.resume(tokens)
    except GuideError as error:
        raise RequestError(str(error)) from None
    return choices
