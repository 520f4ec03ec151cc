"""The tools of a request, and which of them the model is shown."""

from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat import messages as chat
from asyncspec.types.errors import RequestError


class OfferedTool(Struct):
    """One struct for every kind, since Anthropic's own tools have a new type for each release."""

    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None
    mcp_server_name: str | None = None
    parameters: Any = None  # declared so that it can be refused

    def __post_init__(self) -> None:
        if self.type == "function" or (self._is_custom and self.parameters and not self.input_schema):
            raise RequestError("This tool has OpenAI's shape; here a tool has a name and an input_schema, and no type")
        if not self.label:
            raise RequestError("A tool needs a name")

    @property
    def label(self) -> str:
        """A toolset has no name."""
        return self.name or self.mcp_server_name or ("" if self._is_custom else str(self.type))

    @property
    def obstacle(self) -> str | None:
        """Why the model cannot call it, if it cannot."""
        if not self._is_custom:
            return f"this server provides no tool of type {self.type}"
        if self.allowed_callers and "direct" not in self.allowed_callers:
            return "its allowed_callers are code, which this server does not run"
        return None

    @property
    def _is_custom(self) -> bool:
        return self.type in (None, "", "custom")

    def for_chat(self) -> chat.FunctionTool:
        examples = [f"Example input: {msgspec.json.encode(one).decode()}" for one in self.input_examples or []]
        description = "\n".join(filter(None, [self.description, *examples]))
        return chat.FunctionTool(chat.Function(self.label, description or None, self.input_schema, self.strict))


class ToolUseChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "tool" and not self.name:
            raise RequestError("A tool_choice of type tool needs a name")

    def for_chat(self) -> chat.ToolChoice:
        if self.type == "tool":
            return chat.NamedTool(chat.FunctionName(self.name or ""))
        return "required" if self.type == "any" else self.type


class Toolbox:
    """The tools as the conversation leaves them. A template shows one list, so it gets the latest."""

    def __init__(self, offered: list[OfferedTool]) -> None:
        self._tools: dict[str, OfferedTool] = {}
        self._removed: set[str] = set()
        for tool in offered:
            if self._tools.setdefault(tool.label, tool) != tool:
                raise RequestError(f"Two different tools are named {tool.label!r}.", "tools")

    def define(self, tool: OfferedTool) -> None:
        self._tools[tool.label] = tool
        self.add(tool.label)

    def add(self, name: str) -> None:
        if name not in self._tools:
            raise RequestError(f"A tool_addition names {name!r}, which is not among the tools.", "messages")
        self._removed.discard(name)
        self.load(name)

    def remove(self, name: str) -> None:
        self._removed.add(name)

    def load(self, name: str) -> None:
        """It goes last, so that the tools before it stay in the prefix cache."""
        if name in self._tools and self._tools[name].defer_loading:
            self._tools[name] = replace(self._tools.pop(name), defer_loading=False)

    def shown(self, choice: ToolUseChoice) -> tuple[list[chat.FunctionTool], list[str]]:
        """With a note for each that the model cannot call. Raises RequestError if the choice demands such a one."""
        tools = [tool for name, tool in self._tools.items() if name not in self._removed]
        left_out = {tool.label: tool.obstacle for tool in tools if tool.obstacle}
        demanded = choice.name if choice.type == "tool" else None
        if choice.type == "any" and len(left_out) == len(tools):
            demanded = next(iter(left_out), None)
        if demanded in left_out:
            raise RequestError(f"tool_choice demands {demanded!r}, but {left_out[demanded]}.", "tool_choice")

        # Deferred tools that wait for the server's own search would never be found.
        defers = not any((tool.type or "").startswith("tool_search_tool") for tool in tools)
        shown = [
            tool.for_chat()
            for tool in tools
            if not tool.obstacle and not (defers and tool.defer_loading and tool.label != demanded)
        ]
        return shown, [f"The tool {name!r} was left out: {obstacle}." for name, obstacle in left_out.items()]
