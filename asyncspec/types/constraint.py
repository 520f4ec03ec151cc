"""What a reply must look like, as plain data. The guides enforce it."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.types.errors import RequestError

Backend = Literal["auto", "llguidance", "outlines"]
Schema = dict[str, Any] | bool

# The last two are vLLM's names; llguidance enforces the same constraints.
_BACKENDS: dict[str, Backend] = {
    "auto": "auto",
    "outlines": "outlines",
    "llguidance": "llguidance",
    "guidance": "llguidance",
    "xgrammar": "llguidance",
}


class Tool(Struct, frozen=True):
    name: str
    parameters: Schema
    description: str = ""
    strict: bool = False  # refuse a keyword that cannot be enforced, instead of relaxing it


class CallFormat(Struct, frozen=True):
    """How a model writes a call: `opening {"name": NAME, "<arguments_key>": {...}} closing`, in that key order.

    Whitespace may surround the object and separate calls. With an opening marker, free text may come before the
    first call. Without one, a reply is calls if and only if it starts with `{"name"`, whitespace aside.
    Nothing but further calls follows a call.
    """

    opening: str
    closing: str
    arguments_key: str


class ToolCalls(Struct, frozen=True):
    tools: list[Tool]
    call_format: CallFormat
    required: bool = False  # the reply is calls alone
    parallel: bool = True  # it may hold more than one

    @property
    def heads(self) -> dict[str, str]:
        """Each tool's name, by the text of its call's object up to the arguments, without whitespace."""
        return {f'{{"name":"{tool.name}","{self.call_format.arguments_key}":': tool.name for tool in self.tools}


class Constraint(Struct, frozen=True, kw_only=True):
    """At most one rule for the answer, or tool calls, or both: then the reply is either calls or such an answer."""

    json: Schema | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    structural_tag: dict[str, Any] | str | None = None  # as in vLLM; a string holds JSON
    calls: ToolCalls | None = None

    whitespace_pattern: str | None = None  # between JSON tokens
    disable_additional_properties: bool = False  # an empty `properties` or a `patternProperties` lists all the keys
    backend: Backend | None = None  # None: the engine's default
    finish_within_budget: bool = False
    after: str | None = None  # until this marker has been written, any text is allowed and the reply cannot end

    def __post_init__(self) -> None:
        names = ("json", "regex", "choice", "grammar", "structural_tag")
        rules = [name for name in names if getattr(self, name) is not None]
        rules += ["json_object"] * self.json_object
        if len(rules) > 1:
            raise RequestError(f"Give one constraint, not {' and '.join(rules)}.", rules[1])
        if not rules and self.calls is None:
            raise RequestError(
                "A constraint needs one of json, json_object, regex, choice, grammar and structural_tag."
            )


class GuideOptions(Struct, frozen=True):
    """A constraint's options as a client gave them. They stand apart because tools alone can make a constraint."""

    whitespace_pattern: str | None = None
    backend: str | None = None  # checked only if there is something to guide
    finish_within_budget: bool = False
    disable_additional_properties: bool = False

    def apply(self, constraint: Constraint) -> Constraint:
        if self.backend and self.backend not in _BACKENDS:
            raise RequestError("guided_decoding_backend is auto, llguidance or outlines.", "guided_decoding_backend")
        return replace(
            constraint,
            whitespace_pattern=self.whitespace_pattern,
            backend=_BACKENDS[self.backend] if self.backend else None,
            finish_within_budget=self.finish_within_budget,
            disable_additional_properties=self.disable_additional_properties,
        )
