"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.messages import Message
from asyncspec.types.errors import RequestError
from asyncspec.types.request import SamplingParams
from gateway.completions.request import ResponseFormat
from gateway.http.job import Job
from gateway.openai.chat_options import with_chat_options
from gateway.openai.fields import ConstraintFields
from gateway.openai.logprobs import token_text
from gateway.settings import GatewayConfig

_ON_FOR_A_PROMPT = Meta(description="With messages, the default is false.", extra_json_schema={"default": True})


@with_chat_options()
class TokenizeRequest(ConstraintFields, kw_only=True):
    model: str = ""
    return_token_strs: bool = False

    prompt: str | None = None
    add_special_tokens: Annotated[bool, _ON_FOR_A_PROMPT] | UnsetType = UNSET

    messages: list[Message] | None = None
    response_format: ResponseFormat | None = None

    # Declared so that a whole chat body passes. Its other fields do so as unknown ones.
    max_completion_tokens: Any = None
    max_tokens: Any = None
    n: Any = None
    echo: Any = None
    prompt_logprobs: Any = None

    def translate(self, messages: list[Message], config: GatewayConfig) -> Conversation:
        constraint = self.constraint(config, self.response_format.outputs() if self.response_format else None)
        params = SamplingParams(structured_outputs=constraint)
        options = ChatOptions.of(self, add_special_tokens=self.add_special_tokens is True)
        return Conversation(messages, options, params, self.guide_options())


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(Struct):
    tokens: list[int]
    model: str = ""


class Detokenized(Struct):
    prompt: str


async def tokenize(job: Job, body: TokenizeRequest) -> Tokenized:
    engine, tokenizer = job.service.engine, job.service.tokenizer
    job.service.model_name(body.model)
    if body.messages and not body.prompt:
        prompt = await job.prepare_chat(body.translate(body.messages, job.service.config))
        tokens = prompt.request.prompt
    elif body.prompt is not None and not body.messages:
        tokens = await job.tokenize(body.prompt, add_special_tokens=body.add_special_tokens is not False)
    else:
        raise RequestError("Give either prompt or messages.", "prompt")
    texts = [token_text(tokenizer.pieces[token]) for token in tokens] if body.return_token_strs else None
    return Tokenized(len(tokens), engine.info.max_model_len, tokens, texts)


async def detokenize(job: Job, body: DetokenizeRequest) -> Detokenized:
    engine, tokenizer = job.service.engine, job.service.tokenizer
    job.service.model_name(body.model)
    if len(body.tokens) > engine.info.max_model_len:
        raise RequestError(f"tokens exceeds the maximum context length of {engine.info.max_model_len}.", "tokens")
    tokenizer.check_ids(body.tokens, "tokens")
    text = tokenizer.backend.decode(body.tokens, skip_special_tokens=False)  # drops SentencePiece's first space
    return Detokenized(text)
