"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from msgspec import Struct

from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.messages import Message
from asyncspec.types.errors import RequestError
from gateway.http.job import Job
from gateway.openai.logprobs import token_text


class TokenizeRequest(ChatOptions, frozen=True, kw_only=True):
    model: str = ""
    return_token_strs: bool = False

    prompt: str | None = None
    add_special_tokens: bool = True

    messages: list[Message] | None = None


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
        prompt = await job.prepare_chat(Conversation(body.messages, ChatOptions.of(body)))
        tokens = prompt.request.prompt
    elif body.prompt is not None and not body.messages:
        tokens = await job.tokenize(body.prompt, add_special_tokens=body.add_special_tokens)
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
