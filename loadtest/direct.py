"""A workload's requests for an engine in this process, read as the gateway would read them."""

import msgspec

from asyncspec.chat.parser import ReplyParser
from asyncspec.chat.prompt import Chat
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.request import Request
from gateway.completions.chat import ChatRequest
from gateway.settings import GatewayConfig
from loadtest.workload import Body


def engine_request(body: Body, chat: Chat, tokenizer: Tokenizer) -> tuple[Request, ReplyParser]:
    """Raises RequestError or msgspec.ValidationError."""
    fields = msgspec.convert(body, ChatRequest, str_keys=True)
    prompt = chat.prepare(fields.messages, fields.chat_params(GatewayConfig()), **fields.chat_options())
    params = prompt.params
    if params.structured_outputs:
        params.structured_outputs = fields.with_guide_options(params.structured_outputs)
    prediction = tokenizer.encode(fields.prediction.text) if fields.prediction else []
    return Request(prompt.tokens, params, prediction, fields.cache_salt), prompt.parser()
