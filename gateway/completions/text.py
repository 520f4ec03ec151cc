"""`/v1/completions`."""

import codecs
from functools import partial
from typing import Any, Literal, cast

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.types.errors import RequestError
from asyncspec.types.events import Event, Logprob
from asyncspec.types.request import Request, SamplingParams
from gateway.completions.reply import ReplyRenderer, finish_reason
from gateway.completions.request import CompletionFields
from gateway.http.job import Job
from gateway.http.service import Service
from gateway.openai.logprobs import finite, prompt_logprobs, token_name

Prompt = str | list[int]


class TextRequest(CompletionFields, kw_only=True):
    prompt: str | list[int | str | list[int]]  # a text, token ids, or a batch of either
    max_tokens: int = 16
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def echo_only(self) -> bool:
        """Evaluation harnesses score a text in this way. The engine still writes one token, which the reply hides."""
        return self.echo and self.max_tokens == 0

    def prompts(self, max_entries: int) -> list[Prompt]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        if len(self.prompt) > max_entries and not self.truncation:  # before a pass over them, which blocks the loop
            message = f"prompt has {len(self.prompt)} entries, more than the model's maximum context length."
            raise RequestError(message, "prompt")
        kinds = set(map(type, self.prompt))
        if not kinds or (int in kinds and len(kinds) > 1):
            raise RequestError("prompt is a text, a list of token ids, or a list of those, and not empty.", "prompt")
        return cast(list[Prompt], [self.prompt] if int in kinds else self.prompt)


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Struct, omit_defaults=True):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length", "repetition"] | None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: Any = None


async def create_completion(job: Job, body: TextRequest) -> object:
    service = job.service
    model = service.model_name(body.model)
    given = body.prompts(max(service.engine.info.max_model_len, service.config.max_choices))
    service.check_choices(len(given) * body.n)
    wanted = [body.prompt_logprobs, body.logprobs if body.echo else None]
    params = body.params(
        service.config,
        service.defaults,
        max_tokens=1 if body.echo_only else body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=max((count for count in wanted if count is not None), default=None),
    )
    prompts, encoded = zip(*[await _encode(job, body, params, prompt) for prompt in given], strict=True)
    if params.structured_outputs:
        params.structured_outputs = body.guide_options().apply(params.structured_outputs)
    prediction = await job.tokenize(body.prediction.text) if body.prediction else []
    await job.submit(
        *(Request(tokens, params, prediction, body.cache_salt) for tokens in encoded), priority=body.priority
    )
    job.hides_output = body.echo_only
    renderers = [
        _ChoiceRenderer(number * body.n + index, body, prompt, encoded[number], service)
        for number, prompt in enumerate(prompts)
        for index in range(body.n)
    ]
    reply = ReplyRenderer(job, body.reply_id("cmpl", job.id), model, "text_completion", "text_completion")
    return await reply.render(body, renderers)


async def _encode(job: Job, body: TextRequest, params: SamplingParams, prompt: Prompt) -> tuple[Prompt, list[int]]:
    """The prompt as `echo` shows it, and its tokens."""
    truncation, adds = body.truncation, isinstance(prompt, str) and body.add_special_tokens
    if isinstance(prompt, str):
        prompt = prompt[truncation.characters(job.service)] if truncation else prompt
        tokens = await job.tokenize(prompt, add_special_tokens=adds)
    else:
        tokens = prompt
    kept = truncation.apply(job.service, tokens, params, has_added=adds) if truncation else tokens
    return prompt if kept is tokens else kept, kept


class _ChoiceRenderer:
    def __init__(self, index: int, body: TextRequest, prompt: Prompt, ids: list[int], service: Service) -> None:
        self._index = index
        self._body = body
        self._prompt = prompt
        self._prompt_ids = ids
        self._tokenizer = service.tokenizer
        self._name = partial(token_name, service.tokenizer, as_id=body.names_tokens_by_id(service.config))
        self._begun = False
        self._offset = 0  # in characters
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def opening(self) -> list[object]:
        return []

    def step(self, event: Event) -> list[object]:
        part = self.whole(event)
        return [part] if part.text or part.logprobs or part.token_ids or event.finish else []

    def whole(self, event: Event) -> TextChoice:
        body, finish = self._body, event.finish
        part = TextChoice(self._index, "", None, finish_reason(finish.reason, finish) if finish else None)
        if body.logprobs is not None:
            part.logprobs = TextLogprobs([], [], [], [])
        if not self._begun:
            self._begun = True
            self._add_prompt(part, event)
        part.text += event.text
        part.stop_reason = finish.stop_reason if finish else None
        part.token_ids = event.tokens if body.return_token_ids else None
        if part.logprobs:
            for logprob in event.logprobs or ():
                self._add_logprob(part.logprobs, logprob.token, logprob)
        return part

    def _add_prompt(self, part: TextChoice, event: Event) -> None:
        if self._body.return_token_ids:
            part.prompt_token_ids = self._prompt_ids
        if self._body.prompt_logprobs is not None:
            scores = event.prompt_logprobs or []
            part.prompt_logprobs = prompt_logprobs(self._tokenizer, scores, self._body.prompt_logprobs)
        if not self._body.echo:
            return
        part.text = self._prompt if isinstance(self._prompt, str) else self._tokenizer.decode(self._prompt)
        if part.logprobs:
            # The tokenizer may have put a BOS token or a space before the text.
            self._offset = len(part.text) - len(self._tokenizer.decode(self._prompt_ids))
            for token, logprob in zip(self._prompt_ids, [None, *(event.prompt_logprobs or ())], strict=True):
                shown = logprob and replace(logprob, top=logprob.top[: self._body.logprobs])
                self._add_logprob(part.logprobs, token, shown)

    def _add_logprob(self, logprobs: TextLogprobs, token: int, own: Logprob | None) -> None:
        likeliest = [*own.top, (token, own.logprob)] if own else []
        logprobs.tokens.append(self._name(token))
        logprobs.token_logprobs.append(finite(own.logprob) if own else None)
        logprobs.top_logprobs.append({self._name(other): finite(value) for other, value in likeliest} or None)
        logprobs.text_offset.append(max(self._offset, 0))
        self._offset += len(self._decoder.decode(self._tokenizer.pieces[token]))
