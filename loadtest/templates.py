"""Reports which format of tool calls each chat template in a folder gets, and whether calls survive the round trip.

A call survives if the template's rendering of it is admitted by the guide, token by token, and is parsed back equal
wherever the stream is split. Exits with 1 if a template fails that, and gets no warning either.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import uvloop

from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.formats.writing import Call, written
from asyncspec.chat.messages import Function, FunctionCall, FunctionTool, Message, ToolCall
from asyncspec.chat.prompt import Chat, ChatPrompt
from asyncspec.guides.compiler.cache import GuideCompiler
from asyncspec.models.files import ModelFiles
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.errors import GuideError, RequestError, StartupError
from asyncspec.types.format import ID
from asyncspec.types.guide import Guide
from loadtest.coverage import DEFAULT_TOKENIZER
from loadtest.table import table

_STOP = {"type": "object", "properties": {"city": {"type": "string"}, "nights": {"type": "integer"}}}
_TRIP: dict[str, dict[str, Any]] = {
    "title": {"type": "string"},
    "budget": {"type": "number"},
    "by": {"type": "string", "enum": ["rail", "air"]},
    "flexible": {"type": "boolean"},
    "stops": {"type": "array", "items": _STOP},
    "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
_DESCRIBED = {name: schema | {"description": f"The {name}."} for name, schema in _TRIP.items()}
TOOLS = [
    Function("plan", "Plans a trip.", {"type": "object", "properties": _DESCRIBED, "required": ["title", "budget"]}),
    Function("plan_none", "Stays at home.", {"type": "object", "properties": {}}),
]
_PLAIN: Call = "plan", {"title": "Oslo", "budget": 300}
_NESTED = {"by": "rail", "flexible": True, "stops": [{"city": "Malmö", "nights": 2}], "tags": ["sea", "sea view"]}
SAMPLES: dict[str, list[Call]] = {
    "one call": [_PLAIN],
    "no arguments": [("plan_none", {})],
    "two calls": [_PLAIN, ("plan_none", {})],
    "nested values": [("plan", _PLAIN[1] | _NESTED)],
    "digits and null": [("plan", {"title": "1984", "budget": -2.5, "note": None})],
    "awkward text": [("plan", {"title": 'It\'s "<b>{far}</b>",\n  C:\\trips 語🦊', "budget": 1})],
}
_OPTIONS = ChatOptions(tools=[FunctionTool(tool) for tool in TOOLS])
_QUESTION = Message("user", "Plan my trip.")
_SENTENCE = "Let me see."


class RoundTripError(Exception):
    pass


async def round_trip(chat: Chat, compiler: GuideCompiler, calls: list[Call]) -> None:
    adapter = chat.for_tools
    assert adapter
    prompt = chat.prepare(Conversation([_QUESTION], _OPTIONS))
    _check_history(chat, calls)

    form, habits = adapter.calls.formats[0], adapter.habits
    calls = calls if habits.shows_parallel_calls or not habits.shows_calls else calls[:1]
    text = adapter.own_reply(calls).replace(ID, "a1B2c3D4e") if habits.shows_calls else written(form, calls)
    reasoning = prompt.framing.markers.closing if prompt.framing.reasoning == "begun" else ""
    assert prompt.request.params.structured_outputs
    compiled = await compiler.compile(prompt.request.params.structured_outputs)
    for content in "", _SENTENCE:
        reply = reasoning + (content and content + "\n") + text
        _follow(compiled.start(len(reply) * 4), reply.encode(), chat.tokenizer)
        compiled.check(reply)
        for chunks in [list(reply), *([reply[:cut], reply[cut:]] for cut in range(len(reply)))]:
            if (parsed := _parsed(prompt, chunks)) != (content, calls):
                raise RoundTripError(f"parsed as {parsed}")


def _check_history(chat: Chat, calls: list[Call]) -> None:
    made = [
        ToolCall(id=f"call_{n}", function=FunctionCall(name, json.dumps(given)))
        for n, (name, given) in enumerate(calls)
    ]
    results = [Message("tool", f"Result of {call.id}.", tool_call_id=call.id) for call in made]
    text = chat.prepare(Conversation([_QUESTION, Message("assistant", tool_calls=made), *results], _OPTIONS)).text
    after = text.partition(str(_QUESTION.content))[2]
    if not all(str(part) in after for part in [*(one.content for one in results), *(name for name, _ in calls)]):
        raise RoundTripError("the next prompt lacks a call or its result")


def _follow(guide: Guide, data: bytes, tokenizer: Tokenizer) -> None:
    """Takes the forced token, or else the tokenizer's own next one, or else a single byte."""
    while data:
        tokens = [*tokenizer.encode(data[:64].decode(errors="ignore"))[:1], tokenizer.pieces.index(data[:1])]
        tokens = [forced] if (forced := guide.forced()) is not None else list(filter(guide.allows, tokens))
        token = next((token for token in tokens if data.startswith(tokenizer.pieces[token])), None)
        if token is None or (guide := guide.after(token)).retry:
            raise RoundTripError(f"the guide stops at {data[:30]!r}")
        data = data[len(tokenizer.pieces[token]) :]
    if not guide.can_end_after(b""):
        raise RoundTripError("the guide cannot end")


def _parsed(prompt: ChatPrompt, chunks: list[str]) -> tuple[str, list[tuple[str, Any]]]:
    parser = prompt.parser()
    for chunk in chunks:
        parser.feed(chunk)
    parser.feed("", final=True)
    return parser.content, [(call.function.name, call.function.decoded_arguments()) for call in parser.calls]


async def examine(files: ModelFiles, compiler: GuideCompiler, path: Path) -> list[str]:
    """The format, where the sample calls come from, the verdict, and its cause."""
    try:
        chat = Chat(files, str(path))
        chat.prepare(Conversation([_QUESTION], _OPTIONS))
    except (StartupError, RequestError) as error:
        return ["", "", "cannot render", str(error)[:80]]
    adapter = chat.for_tools
    assert adapter
    row = [adapter.calls.name, "the template" if adapter.habits.shows_calls else "us"]
    if not adapter.calls.origin:
        return [row[0], "", "warned" if adapter.habits.shows_tools else "no tools", ""]
    for name, calls in SAMPLES.items():
        try:
            await round_trip(chat, compiler, calls)
        except (RoundTripError, RequestError, GuideError) as error:
            return [*row, "warned" if chat.warnings else "FAILS", f"{name}: {error}"[:120]]
    if not adapter.habits.shows_tools:
        return [*row, "no tools", "its calls survive"]
    return [*row, "warned" if chat.warnings else "survives", " ".join(chat.warnings)[:120]]


async def run(arguments: argparse.Namespace) -> int:
    paths = sorted(arguments.folder.glob("*.jinja"))
    if not paths:
        raise StartupError(f"{arguments.folder} has no .jinja files.")
    files = ModelFiles(arguments.tokenizer)
    compiler = GuideCompiler(files.tokenizer, "llguidance")
    try:
        rows = [[path.stem, *await examine(files, compiler, path)] for path in paths]
    finally:
        compiler.close()
    print(table([["Template", "Format", "Calls rendered by", "Round trip", "Cause"], *rows]))
    counts = Counter(row[3] for row in rows)
    with_tools = counts["survives"] + counts["warned"] + counts["FAILS"]
    print(f"\n{counts['survives']} of the {with_tools} templates that show tools survive.")
    print(", ".join(f"{verdict}: {count}" for verdict, count in counts.most_common()))
    return int(counts["FAILS"] > 0)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m loadtest.templates", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds one template in each .jinja file")
    parser.add_argument("--tokenizer", default=DEFAULT_TOKENIZER, help="a model whose tokens spell the replies")
    try:
        return uvloop.run(run(parser.parse_args(argv)))
    except StartupError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
