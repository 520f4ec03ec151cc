"""The routes under /v1/messages."""

from starlette.routing import BaseRoute, Route

from asyncspec.chat.prompt import ChatPrompt
from asyncspec.types.errors import RequestError
from gateway.http.endpoint import Endpoint
from gateway.http.errors import ApiError
from gateway.http.job import Job
from gateway.http.service import Service
from gateway.http.sse import named_frames
from gateway.messages.renderer import MessageRenderer
from gateway.messages.reply import MessageReply, TokenCount
from gateway.messages.request import MessagesRequest
from gateway.openai.warming import for_warming

# Anthropic's words, at which Claude Code shortens its conversation. It reads the two numbers too.
_TOO_LONG = "prompt is too long"


def routes(service: Service) -> list[BaseRoute]:
    posts = {"/v1/messages": (_create, MessageReply), "/v1/messages/count_tokens": (_count_tokens, TokenCount)}
    return [
        Route(path, Endpoint(service, handler, MessagesRequest, reply), methods=["POST"])
        for path, (handler, reply) in posts.items()
    ]


async def _create(job: Job, body: MessagesRequest) -> object:
    model = job.service.model_name(body.model)
    prompt, notes = await _prepare(job, body)
    job.hides_output = body.max_tokens == 0
    try:
        await job.submit(for_warming(prompt.request) if job.hides_output else prompt.request, priority=body.priority)
    except RequestError:
        tokens, most = len(prompt.request.prompt), job.service.engine.info.max_model_len - 1
        if tokens > most:
            raise RequestError(f"{_TOO_LONG}: {tokens} tokens > {most} maximum") from None
        raise
    renderer = MessageRenderer(job, body, prompt, model, notes)
    if body.stream:
        return named_frames(renderer.steps())
    async for _ in renderer.steps():
        pass
    return renderer.message


async def _count_tokens(job: Job, body: MessagesRequest) -> object:
    job.service.model_name(body.model)
    prompt, notes = await _prepare(job, body)
    return TokenCount(len(prompt.request.prompt), notes)


async def _prepare(job: Job, body: MessagesRequest) -> tuple[ChatPrompt, list[str]]:
    conversation, notes = await job.offload(lambda: body.translate(job.service))
    try:
        return await job.prepare_chat(conversation), notes
    except ApiError as error:
        if error.detail.code == "context_length_exceeded":
            raise RequestError(f"{_TOO_LONG}. {error}") from None
        raise
