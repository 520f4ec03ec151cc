"""The blocks of a request's messages. A type that is not here is refused by its name."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from asyncspec.types.errors import RequestError
from gateway.messages.signatures import hidden_in
from gateway.messages.tools import OfferedTool


class Block(Struct, tag_field="type"):
    def as_text(self) -> str:
        """What it adds to its message's text."""
        return ""


def text_in(content: str | Sequence[Block] | None) -> str:
    """Blocks are joined as a chat message's parts are."""
    return content if isinstance(content, str) else _lines(*(block.as_text() for block in content or ()))


class TextBlock(Block, tag="text"):
    text: str | None = None

    def as_text(self) -> str:
        return self.text or ""


class ImageBlock(Block, tag="image"):
    def __post_init__(self) -> None:
        raise RequestError("An image is not supported: only text is")


class Citations(Struct):
    enabled: bool | None = None

    def __post_init__(self) -> None:
        if self.enabled:
            raise RequestError("citations are not supported")


class DocumentSource(Struct):
    type: str
    data: str | None = None
    content: str | list[TextBlock | ImageBlock] | None = None

    def __post_init__(self) -> None:
        if self.type not in ("text", "content"):
            raise RequestError(f"A document from a source of type {self.type!r} is not supported: send its text")


class DocumentBlock(Block, tag="document"):
    source: DocumentSource
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None

    def as_text(self) -> str:
        return _lines(self.title, self.context, self.source.data, text_in(self.source.content))


class SearchResultBlock(Block, tag="search_result"):
    content: list[TextBlock]
    title: str | None = None
    source: str | None = None
    citations: Citations | None = None

    def as_text(self) -> str:
        return _lines(self.title, self.source, text_in(self.content))


class ThinkingBlock(Block, tag="thinking"):
    thinking: str | None = None
    signature: str | None = None

    def reasoning(self) -> str:
        return self.thinking or hidden_in(self.signature or "")


class RedactedThinkingBlock(Block, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class FallbackBlock(Block, tag="fallback"):
    """Marks where another model took over, and is in no prompt."""


class ToolUseBlock(Block, tag="tool_use"):
    name: str
    id: str | None = None
    input: dict[str, Any] | None = None


class ToolReferenceBlock(Block, tag="tool_reference"):
    """What a client's own search for tools has found."""

    tool_name: str

    def as_text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


class ToolResultBlock(Block, tag="tool_result"):
    tool_use_id: str | None = None
    content: str | list[TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None

    def result(self) -> str:
        """Templates have no mark for a failure, so the text says it."""
        text = text_in(self.content)
        return f"Error: {text}" if self.is_error or self.status == "failed" else text


class ToolByName(Struct, tag_field="type", tag="tool_reference"):
    name: str


class ToolByDefinition(Struct, tag_field="type", tag="tool_definition"):
    definition: OfferedTool


class ToolAdditionBlock(Block, tag="tool_addition"):
    tool: ToolByName | ToolByDefinition


class ToolRemovalBlock(Block, tag="tool_removal"):
    tool: ToolByName


_Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock
UserBlock = _Readable | ToolResultBlock
AssistantBlock = _Readable | ThinkingBlock | RedactedThinkingBlock | FallbackBlock | ToolUseBlock
SystemBlock = _Readable | ToolAdditionBlock | ToolRemovalBlock


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))
