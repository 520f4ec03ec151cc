"""A request's tools and its choice among them, as the plain functions that a model is shown."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from asyncspec.chat import messages as chat
from asyncspec.chat.instructions import text_function
from asyncspec.types.constraint import InputGrammar
from asyncspec.types.errors import RequestError

_CALLABLE = ("function", "custom")
_DEFAULT_NAMESPACE = "functions"  # OpenAI's name for the tools that have none
_MAX_NAMESPACE = 128  # characters, as for a whole name; each of its tools repeats it

# Any text, because there are ever new types of hosted tool. The OpenAPI document lists those that are served.
_SERVED = {"enum": [*_CALLABLE, "namespace"]}
ToolType = Annotated[str, Meta(extra_json_schema={"anyOf": [_SERVED, {"type": "string"}]})]
ChoiceType = Annotated[
    str, Meta(extra_json_schema={"anyOf": [_SERVED, {"enum": ["allowed_tools"]}, {"type": "string"}]})
]


class InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    def grammar(self) -> InputGrammar | None:
        if self.type == "text" and not self.definition:
            return None
        if self.type == "text" or not (self.syntax and self.definition):
            raise RequestError("A tool's grammar needs the type grammar, a syntax and a definition.", "tools")
        return InputGrammar(self.syntax, self.definition)


class SingleTool(Struct):
    type: ToolType = "function"
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | UnsetType | None = UNSET
    allowed_callers: list[str] | UnsetType | None = UNSET
    input_schema: dict[str, Any] | UnsetType | None = UNSET  # Anthropic's name, declared so that it can be refused

    def function(self, name: str) -> chat.Function:
        grammar = self.format.grammar() if self.format else None
        if self.input_schema and not self.parameters:
            raise RequestError("A tool's schema goes in parameters, not in input_schema.", "tools")
        if self.type == "function":
            if grammar:
                raise RequestError("A tool with a grammar needs the type custom.", "tools")
            return chat.Function(name, self.description, self.parameters, self.strict)
        if self.parameters:
            raise RequestError("A tool with parameters needs the type function.", "tools")
        return text_function(name, self.description or "", grammar)


class ResponseTool(SingleTool):
    tools: list[SingleTool] | UnsetType | None = UNSET  # of a namespace

    @property
    def is_hosted(self) -> bool:
        """Or built into OpenAI's models, as their shell is. None of these has a name."""
        return self.type not in (*_CALLABLE, "namespace") and not self.name


class ChosenTool(Struct, omit_defaults=True):
    type: ChoiceType
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None  # of an MCP server; only echoed


class ChosenTools(ChosenTool, omit_defaults=True):
    """One tool, or with the type allowed_tools, a list."""

    tools: list[ChosenTool] | None = None
    mode: Literal["auto", "required"] | None = None


ResponseToolChoice = Literal["auto", "none", "required"] | ChosenTools


class Offered(Struct):
    tool: SingleTool
    namespace: ResponseTool | None = None

    @property
    def namespace_name(self) -> str | None:
        return self.namespace.name if self.namespace else None

    @property
    def name(self) -> str:
        return full_name(self.namespace_name, self.tool.name)


def full_name(namespace: str | None, name: str) -> str:
    """As the model knows it. OpenAI allows no dot in a name, so this cannot be another tool's."""
    return f"{namespace}.{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


class Toolbox:
    def __init__(self, tools: list[ResponseTool], added: list[ResponseTool], choice: ResponseToolChoice) -> None:
        """`added` are from additional_tools items, where a later tool takes the place of an earlier one."""
        self._hosted = list(dict.fromkeys(tool.type for tool in tools + added if tool.is_hosted))
        self.notes = [f"The {kind} tool was left out, since this server cannot run it." for kind in self._hosted]
        later = {one.name: one for one in self._flattened(added)}
        self._offered = [one for one in self._flattened(tools) if one.name not in later] + list(later.values())
        self._by_name = {one.name: one for one in self._offered}
        if len(self._offered) > chat.MAX_TOOLS:
            raise RequestError(f"tools takes up to {chat.MAX_TOOLS} tools, not {len(self._offered)}.", "tools")
        self.choice = self._for_chat(choice)

    def __getitem__(self, name: str) -> Offered:
        return self._by_name[name]

    def functions(self) -> list[chat.FunctionTool]:
        """A namespace's description may be long, so it goes only with the first of its tools that the model sees."""
        functions = [chat.FunctionTool(one.tool.function(one.name)) for one in self._offered]
        shown, _ = chat.choose_tools(functions, self.choice)
        described = set()
        for place, function in enumerate(shown):
            namespace = self[function.name].namespace
            if namespace and namespace.description and namespace.name not in described:
                described.add(namespace.name)
                about = f"{function.description or ''}\n\nAbout the {namespace.name} tools: {namespace.description}"
                shown[place] = replace(function, description=about.lstrip())
        return list(map(chat.FunctionTool, shown))

    def _flattened(self, tools: list[ResponseTool]) -> Iterator[Offered]:
        for place, outer in enumerate(tools):
            if outer.is_hosted:
                continue
            namespace = outer if outer.type == "namespace" else None
            if namespace and len(namespace.name) > _MAX_NAMESPACE:
                raise RequestError(f"A namespace's name takes up to {_MAX_NAMESPACE} characters.", "tools")
            for tool in (outer.tools or []) if namespace else [outer]:
                if tool.type not in _CALLABLE:
                    raise RequestError(
                        f"A tool of type {tool.type!r} is not supported; use function or custom.", "tools"
                    )
                if not (tool.name and outer.name):
                    kind = (outer if tool.name else tool).type
                    raise RequestError(f"A {kind} needs a `name` - at `$.tools[{place}]`.", "tools")
                if tool.allowed_callers and "direct" not in tool.allowed_callers:
                    self.notes.append(f"The tool {tool.name} was left out, since only a hosted program may call it.")
                else:
                    yield Offered(tool, namespace)

    def _for_chat(self, choice: ResponseToolChoice) -> chat.ToolChoice:
        if isinstance(choice, str):
            if choice == "required" and self._hosted and not self._offered:
                raise _demanded(self._hosted[0])
            return choice
        is_list = choice.type == "allowed_tools"
        wanted: list[ChosenTool] = (choice.tools or []) if is_list else [choice]
        if len(wanted) > chat.MAX_TOOLS:
            raise RequestError(f"tool_choice takes up to {chat.MAX_TOOLS} tools, not {len(wanted)}.", "tool_choice")
        mode = (choice.mode or "auto") if is_list else "required"
        named = [chat.NamedTool(chat.FunctionName(name)) for one in wanted for name in self._names(one)]
        if mode == "required" and wanted and not named:
            raise _demanded(wanted[0].type)
        return named[0] if choice.type in _CALLABLE else chat.AllowedTools(chat.Subset(named, mode))

    def _names(self, chosen: ChosenTool) -> list[str]:
        """A hosted tool has none. A name that no tool has stays, for the conversation to refuse."""
        if chosen.type not in (*_CALLABLE, "namespace"):
            return []
        if not chosen.name:
            raise RequestError(f"A {chosen.type} in tool_choice needs a name.", "tool_choice")
        if chosen.type == "namespace":
            return [one.name for one in self._offered if one.namespace_name == chosen.name] or [chosen.name]
        name = full_name(chosen.namespace, chosen.name)
        if name in self._by_name or chosen.namespace:
            return [name]
        found = [full for full, one in self._by_name.items() if one.tool.name == name]
        if len(found) > 1:
            raise RequestError(f"tool_choice could mean {' or '.join(found)}; give its namespace.", "tool_choice")
        return found or [name]


def _demanded(kind: str) -> RequestError:
    return RequestError(f"tool_choice demands the {kind} tool, which this server cannot run.", "tool_choice")
