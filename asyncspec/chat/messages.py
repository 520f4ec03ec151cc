"""Messages and tools in OpenAI's shapes. Null and empty mean absent, and unknown keys pass."""

import re
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from asyncspec.types.constraint import InputGrammar, Tool
from asyncspec.types.errors import RequestError

MAX_TOOLS = 128
_TOOL_NAME = re.compile(r'[^\s"\\\x00-\x1f\x7f]{1,128}')  # reads the same in a JSON string, and holds no whitespace
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Part(Struct, frozen=True):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None

    def __post_init__(self) -> None:
        if self.type not in _TEXT_PARTS:
            raise RequestError(f"Content of type {self.type!r} is not supported: only text is.")


def text_of(content: str | list[Part] | None) -> str:
    if isinstance(content, list):
        return "\n".join(filter(None, (part.text or part.refusal for part in content)))
    return content or ""


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None

    def decoded_arguments(self) -> Any:
        """Templates expect an object. Text that is not JSON, as from a reply that was cut, stays text."""
        if not isinstance(self.arguments, str):
            return self.arguments or {}
        try:
            return msgspec.json.decode(self.arguments.strip() or "{}")
        except (ValueError, RecursionError):
            return self.arguments


class ToolCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function"] | None = "function"
    function: FunctionCall


class Message(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for reasoning_content

    def for_template(self) -> dict[str, Any]:
        """Absent fields are left out, since templates test for a key rather than for its value."""
        calls = [
            {
                "id": call.id or "",
                "type": "function",
                "function": {"name": call.function.name, "arguments": call.function.decoded_arguments()},
            }
            for call in self.tool_calls or []
        ]
        optional = {
            "name": self.name,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text_of(self.content)} | {
            key: value for key, value in optional.items() if value
        }


class Function(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def for_template(self) -> dict[str, Any]:
        """No field is left out, since some templates fail without one."""
        fields = {"description": self.description or "", "parameters": self.parameters or _NO_PARAMETERS}
        return {"type": "function", "function": {"name": self.name, **fields}}

    def for_guide(self) -> Tool:
        if not _TOOL_NAME.fullmatch(self.name):
            raise RequestError(
                "A tool's name takes 1 to 128 characters and no space, quote, backslash or control character: "
                f"{self.name[:130]!r}.",
                "tools",
            )
        schema = self.parameters or _NO_PARAMETERS
        kind = schema.get("type", "object")
        if "object" not in (kind if isinstance(kind, list) else [kind]):
            raise RequestError(f"The parameters of tool {self.name!r} must be a schema of type object.", "tools")
        return Tool(self.name, schema | {"type": "object"}, self.description or "", bool(self.strict))


class TextFunction(Function, frozen=True):
    """A tool that takes text. `instructions.text_function` makes one."""

    grammar: InputGrammar | None = None

    def for_guide(self) -> Tool:
        return replace(super().for_guide(), grammar=self.grammar)


class FunctionTool(Struct, frozen=True):
    function: Function
    type: Literal["function"] = "function"


class FunctionName(Struct, frozen=True):
    name: str


class NamedTool(Struct, frozen=True, tag_field="type", tag="function"):
    function: FunctionName


class Subset(Struct, frozen=True):
    tools: list[NamedTool]
    mode: Literal["auto", "required"] = "auto"


class AllowedTools(Struct, frozen=True, tag_field="type", tag="allowed_tools"):
    allowed_tools: Subset


ToolChoice = Literal["auto", "none", "required"] | NamedTool | AllowedTools


def choose_tools(tools: list[FunctionTool], choice: ToolChoice) -> tuple[list[Function], bool]:
    """The functions that the reply may call, and whether it must."""
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"tools takes up to {MAX_TOOLS} tools, not {len(tools)}.", "tools")
    functions: dict[str, Function] = {}
    for tool in tools:
        if functions.setdefault(tool.function.name, tool.function) != tool.function:
            raise RequestError(f"Two different tools are named {tool.function.name!r}.", "tools")

    if isinstance(choice, NamedTool):
        names, required = [choice.function.name], True
    elif isinstance(choice, AllowedTools):
        subset = choice.allowed_tools
        names, required = [tool.function.name for tool in subset.tools], subset.mode == "required"
    else:
        names, required = [] if choice == "none" else list(functions), choice == "required"

    for name in names:
        if name not in functions:
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools.", "tool_choice")
    if required and not names:
        raise RequestError("tool_choice requires a call, but there is no tool to call.", "tool_choice")
    return [function for name, function in functions.items() if name in names], required
