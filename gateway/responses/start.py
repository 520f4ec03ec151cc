"""From a request to a running response. JSON, SSE and the WebSocket all start here."""

import msgspec
from msgspec.structs import replace

from asyncspec.chat.conversation import Conversation
from asyncspec.chat.prompt import ChatPrompt
from gateway.http.errors import ApiError
from gateway.http.job import Job
from gateway.openai.warming import for_warming
from gateway.responses.history import History, InputItem
from gateway.responses.renderer import ResponseRenderer
from gateway.responses.reply import Response
from gateway.responses.request import ResponseRequest, TextFormat, TextOptions
from gateway.responses.store import MAX_BYTES, Store
from gateway.responses.tools import Toolbox
from gateway.responses.truncation import prepare_truncated, without_oldest


async def start_response(
    job: Job, body: ResponseRequest, shared: Store, private: Store | None = None
) -> ResponseRenderer:
    """Raises whatever is wrong with the request. `private` is a WebSocket's own store, for `store: false`."""
    body.check()
    service, stores = job.service, [shared, private] if private else [shared]
    model = service.model_name(body.model)
    earlier, items = _previous(body.previous_response_id, stores), body.items()
    cited = {item.id: _cited(item.id, stores) for item in items if item.is_reference}

    def translate() -> tuple[History, Toolbox, Conversation]:
        found = {name: msgspec.json.decode(data, type=InputItem) for name, data in cited.items()}
        history = msgspec.json.decode(earlier, type=History)
        history = history.then([found[item.id] if item.is_reference else item for item in items])
        _check_size(job, "The conversation's additional_tools", len(msgspec.json.encode(history.tools)))
        toolbox = Toolbox(body.tools or [], history.tools, body.tool_choice)
        return history, toolbox, body.translate(history.messages, toolbox, service.config, service.defaults)

    _check_size(job, "The items that input refers to", sum(len(cited[item.id]) for item in items if item.is_reference))
    history, toolbox, conversation = await job.offload(translate)
    if body.truncation == "auto":
        prompt, dropped = await prepare_truncated(job, conversation)
        history = replace(history, messages=without_oldest(history.messages, dropped))
    else:
        prompt, dropped = await job.prepare_chat(conversation), 0
    job.hides_output = not body.generates
    await job.submit(prompt.request if body.generates else for_warming(prompt.request), priority=body.priority)

    response = _new_response(job, body, prompt, model)
    response.notes = toolbox.notes + [f"Messages left out to fit the context: {dropped}."] * bool(dropped)
    if body.reasoning and body.reasoning.context == "all_turns":
        oldest = next(filter(None, (message.reasoning_content for message in history.messages)), "")
        response.notes += ["The chat template left out earlier reasoning."] * (oldest.strip() not in prompt.text)
    store, continues = shared if body.store else private, bool(conversation.options.continue_final_message)
    return ResponseRenderer(job, body, response, prompt, history, toolbox, store, continues=continues)


def response_id(job: Job) -> str:
    return f"resp_{job.id}"


def _previous(previous_id: str | None, stores: list[Store]) -> bytes:
    if not previous_id:
        return b"{}"
    for store in stores:
        if entry := store.get(previous_id):
            if len(entry.conversation) > MAX_BYTES:  # the context does not limit what a template leaves out
                message = f"The conversation has more than {MAX_BYTES} bytes; send what it still needs as input."
                raise ApiError(400, message, param="previous_response_id")
            return entry.conversation
    message = "The previous response was not stored, or has been dropped; send the whole conversation as input."
    raise ApiError(400, message, param="previous_response_id", code="previous_response_not_found")


def _cited(item_id: str | None, stores: list[Store]) -> bytes:
    if not item_id:
        raise ApiError(400, "An item_reference in input needs an id.", param="input")
    for store in stores:
        if item := store.item(item_id):
            return item
    message = (
        f"The item {item_id[:100]!r} was not stored, or has been dropped; send it whole, not as an item_reference."
    )
    raise ApiError(400, message, param="input", code="item_not_found")


def _check_size(job: Job, subject: str, size: int) -> None:
    """For what the store adds to a request, which the limit on a body does not cover."""
    if size > (limit := job.service.config.max_body_bytes):
        raise ApiError(400, f"{subject} have more than {limit} bytes.", param="input")


def _new_response(job: Job, body: ResponseRequest, prompt: ChatPrompt, model: str) -> Response:
    text = body.text or TextOptions()
    return Response(
        id=response_id(job),
        created_at=job.created,
        model=model,
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        store=body.store,
        metadata=body.metadata or {},
        max_output_tokens=prompt.request.params.max_tokens,
        temperature=prompt.request.params.temperature,
        top_p=prompt.request.params.top_p,
        text=replace(text, format=text.format or TextFormat("text")),
        tools=[tool for tool in body.tools or [] if not tool.is_hosted],
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning=body.reasoning,
        truncation=body.truncation,
        seed=job.seed,
        guide=job.guide,
    )
