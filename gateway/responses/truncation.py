"""`truncation: "auto"`: a conversation loses its oldest turns until it leaves room for a reply."""

import itertools

from msgspec.structs import replace

from asyncspec.chat.conversation import Conversation
from asyncspec.chat.messages import Message
from asyncspec.chat.prompt import ChatPrompt
from gateway.http.errors import ApiError
from gateway.http.job import Job

_KEPT = ("system", "developer")
_ROOM_SHARE = 4  # the reply is left its max_output_tokens, but no more than the context divided by this


async def prepare_truncated(job: Job, conversation: Conversation) -> tuple[ChatPrompt, int]:
    """The prompt, and how many messages it lacks. System messages stay, as does all from the last user message on."""
    messages, context = conversation.messages, job.service.engine.info.max_model_len
    limit = context - min(conversation.params.max_tokens or context, context // _ROOM_SHARE)
    roles = [message.role for message in messages if message.role not in _KEPT]
    cuts = [0, *(at for at, role in enumerate(roles) if at and role == "user")]

    async def prepare(turn: int) -> tuple[ChatPrompt, int]:
        kept = without_oldest(messages, cuts[turn])
        return await job.prepare_chat(replace(conversation, messages=kept)), cuts[turn]

    low, high, turn, fitting = 0, len(cuts) - 1, 0, None
    while low < high:  # bisection, whose first try is the whole conversation
        try:
            found = await prepare(turn)
        except ApiError as error:
            if error.detail.code != "context_length_exceeded":
                raise
            found = None
        if found and len(found[0].request.prompt) <= limit:
            high, fitting = turn, found
        else:
            low = turn + 1
        turn = (low + high) // 2
    return fitting or await prepare(high)


def without_oldest(messages: list[Message], count: int) -> list[Message]:
    numbers = itertools.count()
    return [message for message in messages if message.role in _KEPT or next(numbers) >= count]
