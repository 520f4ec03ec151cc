"""A request, checked against the model and resolved into what its choices share."""

import secrets

from asyncspec.decoding.bans import Bans
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.scheduling.sequence import Group
from asyncspec.types.errors import RequestError
from asyncspec.types.events import Logprob
from asyncspec.types.guide import CompiledGuide, Guide
from asyncspec.types.mask import Mask, all_but
from asyncspec.types.plan import Sampling
from asyncspec.types.request import Request

Category = tuple[bool, bool]  # (free text, greedy); drafters do about equally well on replies of one category


class Unguided:
    """The guide of free text."""

    steered = ()
    retry = None

    def forced(self) -> None:
        return None

    def expected(self) -> None:
        return None

    def allows(self, token: int) -> bool:
        return True

    def mask(self) -> None:
        return None

    def after(self, token: int) -> Guide:
        return self

    def can_end_after(self, data: bytes) -> bool:
        return True


def check_request(request: Request, tokenizer: Tokenizer, max_model_len: int) -> None:
    params = request.params
    if not request.prompt:
        raise RequestError("The prompt is empty.", "prompt")
    if len(request.prompt) >= max_model_len:
        raise RequestError(
            f"The prompt has {len(request.prompt)} tokens, which leaves no room for a reply: "
            f"the model's maximum context length is {max_model_len} tokens.",
            "prompt",
        )
    if len(request.committed) not in (0, params.n):
        raise RequestError("committed needs one list of tokens for each choice.", "committed")
    constraint, detection = params.structured_outputs, params.repetition_detection
    if constraint and constraint.finish_within_budget and detection and detection.max_pattern_size:
        message = "repetition_detection would cut a reply that finish_within_budget must end validly; give one of them."
        raise RequestError(message, "repetition_detection")
    tokenizer.check_ids(request.prompt, "prompt")
    for name in "logit_bias", "stop_token_ids", "allowed_token_ids", "logprob_token_ids":
        tokenizer.check_ids(getattr(params, name) or (), name)
    for tokens in request.committed:
        tokenizer.check_ids(tokens, "committed")


def make_group(request: Request, tokenizer: Tokenizer) -> Group:
    tokenizer.check_ids(request.prediction, "prediction")
    return Group(request.priority, request.prediction)


class Rules:
    def __init__(
        self, request: Request, group: Group, guide: CompiledGuide | None, tokenizer: Tokenizer, max_model_len: int
    ) -> None:
        params = request.params
        self.request = request
        self.group = group
        self.prompt_logprobs: list[Logprob] = []  # as far as any choice has scored them
        self.guide = guide
        self.seed = secrets.randbits(31) if params.seed is None else params.seed  # exact in every client's numbers
        self.budget = min(params.max_tokens or max_model_len, max_model_len - len(request.prompt))
        self.start: Guide = guide.start(self.budget) if guide else Unguided()
        self.sampling = Sampling(
            temperature=params.temperature if params.temperature >= 1e-5 else 0.0,  # less would overflow float32
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=params.logit_bias or {},
            logprobs=len(params.logprob_token_ids or ()) or params.logprobs,
            logprob_tokens=params.logprob_token_ids or [],
        )
        self.category: Category = guide is None, self.sampling.temperature == 0
        constraint = params.structured_outputs
        self.has_free_text = not constraint or constraint.has_free_text
        self.vocab_size = tokenizer.vocab_size
        self.eos_ids = frozenset(tokenizer.eos_ids)
        # A chat's first turn ends as a reply does. It is the system prompt and the tools, if there are any.
        self.preamble = min((request.prompt.index(end) + 1 for end in self.eos_ids if end in request.prompt), default=0)
        self.stop_ids = frozenset(params.stop_token_ids or ())
        self.ends_at_eos = bool(guide) or not params.ignore_eos  # nothing can follow the end of a guided reply
        self.has_stops = bool(params.stop_strings or self.stop_ids)

        self._pieces = tokenizer.pieces
        self._hidden = _hidden_tokens(request, tokenizer)
        self._no_stop_before = self.budget if guide and params.ignore_eos else params.min_tokens
        self._not_stops = all_but(self.eos_ids | self.stop_ids, self.vocab_size) if self._no_stop_before else None
        self._bans = Bans(params, tokenizer) if params.allowed_token_ids or params.bad_words else None
        masked = self.budget if guide or self._bans else self._no_stop_before
        self.masked_until = len(request.prompt) + masked  # a position
        self.drafts = params.speculation != "off" and self.budget > 1

    def piece(self, token: int) -> bytes:
        return b"" if token in self._hidden else self._pieces[token]

    def mask(self, guide: Guide, tokens: list[int], guesses: list[int]) -> Mask | None:
        """For the pick after a choice's tokens and these guesses. The guide outranks the request's other wishes.

        Each of those narrows the mask unless nothing would be left: its bans, and no stop while it is too early.
        """
        mask, prompt = guide.mask(), len(self.request.prompt)
        wishes = self._bans.after(tokens[max(prompt, len(tokens) - self._bans.reach) :] + guesses) if self._bans else []
        if self._not_stops is not None and len(tokens) + len(guesses) - prompt < self._no_stop_before:
            wishes = [*wishes, self._not_stops]
        for wish in wishes:
            if (narrowed := wish if mask is None else mask & wish).any():
                mask = narrowed
        return mask


def _hidden_tokens(request: Request, tokenizer: Tokenizer) -> frozenset[int]:
    """Special tokens write no text, unless they are asked for or are part of a constraint's markers."""
    if not request.params.skip_special_tokens:
        return frozenset()
    constraint = request.params.structured_outputs
    return (
        tokenizer.special_ids - tokenizer.specials_in(constraint.marker_text) if constraint else tokenizer.special_ids
    )
