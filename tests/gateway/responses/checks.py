"""What OpenAI's own types and rules ask of a response's events."""

from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.chat.samples import WEATHER

TOOL = {"type": "function", "strict": True, **WEATHER["function"]}
ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_EVENT = TypeAdapter(ResponseStreamEvent)


def text_of(item):
    if "call_id" in item:
        return item["arguments" if item["type"] == "function_call" else "input"]
    return "".join(part["text"] for part in item["content"])


def checked(events):
    """The final response, given that the events are valid, in order, and add up to it."""
    events = [event if isinstance(event, dict) else event.to_dict() for event in events]
    for number, event in enumerate(events):
        _EVENT.validate_python(event)
        assert event["sequence_number"] == number
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1]["type"] in ENDINGS

    response, middle = events[-1]["response"], events[2:-1]
    indexes = [event["output_index"] for event in middle]
    assert indexes == sorted(indexes)
    assert len(set(indexes)) == len(response["output"])
    for index, item in enumerate(response["output"]):
        added, *between, done = (event for event in middle if event["output_index"] == index)
        assert (added["type"], text_of(added["item"])) == ("response.output_item.added", "")
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in between} == {item["id"]}
        of_summary = [event for event in between if "summary_index" in event]
        assert _deltas(event for event in between if "summary_index" not in event) == text_of(item)
        assert _deltas(of_summary) == "".join(part["text"] for part in item.get("summary", []))
        assert [event["part"]["text"] for event in of_summary if "part" in event] == [
            text for part in item.get("summary", []) for text in ("", part["text"])
        ]
    return response


def _deltas(events):
    return "".join(event.get("delta", "") for event in events)


def user(text):
    return {"role": "user", "content": text}


def said(response):
    return [(item["type"], text_of(item)) for item in response["output"]]
