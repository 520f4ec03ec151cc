"""What a reply must look like, as plain data. The guides enforce it."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.types.errors import RequestError
from asyncspec.types.format import CallFormat, Framing, Markers

Backend = Literal["auto", "llguidance", "outlines"]
Schema = dict[str, Any] | bool
ONE_LINE = " ?"  # the whitespace pattern that disable_any_whitespace stands for

# The last two are vLLM's names; llguidance enforces the same constraints.
_BACKENDS: dict[str, Backend] = {
    "auto": "auto",
    "outlines": "outlines",
    "llguidance": "llguidance",
    "guidance": "llguidance",
    "xgrammar": "llguidance",
}


# A tool that takes text is, to the model, a function with this one parameter.
INPUT = "input"
TEXT_PARAMETERS = {
    "type": "object",
    "properties": {INPUT: {"type": "string"}},
    "required": [INPUT],
    "additionalProperties": False,
}


class InputGrammar(Struct, frozen=True):
    syntax: Literal["lark", "regex"]
    definition: str


class Tool(Struct, frozen=True):
    name: str
    parameters: Schema
    description: str = ""
    strict: bool = False  # refuse a keyword that cannot be enforced, instead of relaxing it
    grammar: InputGrammar | None = None

    def __post_init__(self) -> None:
        if self.grammar and self.parameters != TEXT_PARAMETERS:
            raise RequestError(f"Tool {self.name} has a grammar, so its one parameter is the string {INPUT}.", "tools")


class ToolCalls(Struct, frozen=True):
    """Free text may come before the first call, and nothing but further calls after it."""

    tools: list[Tool]
    formats: list[CallFormat]  # the reply keeps to one of them
    required: bool = False  # the reply is calls alone
    parallel: bool = True  # it may hold more than one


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
    framing: Framing | None = None  # a conversation's fuller form of `after`

    def __post_init__(self) -> None:
        names = ("json", "regex", "choice", "grammar", "structural_tag")
        rules = [name for name in names if getattr(self, name) is not None]
        rules += ["json_object"] * self.json_object
        if len(rules) > 1:
            raise RequestError(f"Give one constraint, not {' and '.join(rules)}.", rules[1])
        if not rules and self.calls is None and self.framing is None:
            raise RequestError(
                "A constraint needs one of json, json_object, regex, choice, grammar and structural_tag."
            )

    @property
    def frame(self) -> Framing:
        return Framing(Markers(closing=self.after), "begun") if self.after else self.framing or Framing()

    @property
    def has_rule(self) -> bool:
        """Whether the answer is constrained, if the reply is one."""
        return (
            self.json_object or (self.json, self.regex, self.choice, self.grammar, self.structural_tag) != (None,) * 5
        )

    @property
    def has_free_text(self) -> bool:
        """Whether a reply may reason, or answer as it likes."""
        bound = self.has_rule or (self.calls and self.calls.required)
        return self.frame.reasoning != "none" or self.structural_tag is not None or not bound

    @property
    def marker_text(self) -> str:
        """All that frames the reply or its calls. A special token whose text stands here is read as that text."""
        markers = self.frame.markers
        texts = [markers.opening, markers.closing, *markers.silent]
        for form in self.calls.formats if self.calls else ():
            texts += [form.opening, form.head, form.tail, form.separator or "", form.closing, form.own_quote or ""]
            if parameters := form.parameters:
                texts += [parameters.before_key, parameters.after_key, parameters.after_value, parameters.separator]
        return "".join(texts)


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
