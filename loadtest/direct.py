"""A workload's requests for an engine in this process, read as the gateway reads them."""

import msgspec

from asyncspec.chat.prompt import Chat, ChatPrompt
from asyncspec.engine.defaults import SamplingDefaults
from gateway.completions.chat import ChatRequest
from gateway.settings import GatewayConfig
from loadtest.workload import Body


def chat_prompt(body: Body, chat: Chat) -> ChatPrompt:
    """Raises RequestError or msgspec.ValidationError."""
    return chat.prepare(
        msgspec.convert(body, ChatRequest, str_keys=True).translate(GatewayConfig(), SamplingDefaults())
    )
