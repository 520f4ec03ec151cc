"""Requests through the `anthropic` package, with replies checked against its types."""

import anthropic
from anthropic.types import Message

from tests.chat.samples import CITY, HELLO
from tests.server import PATIENCE

KEY = "sk-test"
NO_THINKING = {"type": "disabled"}
WEATHER = {"name": "weather", "description": "Wind and rain.", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}


def client_of(server, key=KEY):
    options = {"max_retries": 0, "timeout": PATIENCE, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=server.url, api_key=key, **options)


def arguments(**fields):
    return {"model": "tiny", "messages": HELLO, "max_tokens": 30, "extra_body": {"seed": 1} | fields}


def create(client, **fields):
    return client.messages.create(**arguments(**fields))


def both_ways(client, **fields):
    """The message, which a stream of the same request must add up to."""
    whole = create(client, **fields)
    with client.messages.stream(**arguments(**fields)) as stream:
        streamed = Message.model_validate(stream.get_final_message().to_dict())
    assert _lasting(streamed) == _lasting(whole)
    return whole


def _lasting(message):
    """Without the ids, and whatever depends on the cache."""
    blocks = [block.model_dump(exclude={"id", "parsed_output"}) for block in message.content]
    usage = message.usage
    counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens, usage.output_tokens_details
    return blocks, message.stop_reason, message.stop_sequence, counts, message.seed


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def system(*blocks, **fields):
    return {"role": "system", "content": list(blocks), **fields}


def use(name, **arguments):
    return {"type": "tool_use", "id": f"toolu_{name}", "name": name, "input": arguments}


def result(name, content, **fields):
    return {"type": "tool_result", "tool_use_id": f"toolu_{name}", "content": content, **fields}
