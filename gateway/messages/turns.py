"""A request's messages, and their translation into those that a template takes."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Literal

from msgspec import Struct

from asyncspec.chat.messages import FunctionCall, Message, ToolCall
from gateway.messages import blocks
from gateway.messages.blocks import Block, TextBlock, text_in
from gateway.messages.tools import Toolbox

# Claude Code starts its system prompt with this. It changes between conversations, which could then share no cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Effort(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class UserTurn(Struct, tag_field="role", tag="user"):
    content: str | list[blocks.UserBlock] | None = None


class AssistantTurn(Struct, tag_field="role", tag="assistant"):
    content: str | list[blocks.AssistantBlock] | None = None


class SystemTurn(Struct, tag_field="role", tag="system"):
    content: str | list[blocks.SystemBlock] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Effort | None = None


Turn = UserTurn | AssistantTurn | SystemTurn


def chat_messages(turns: list[Turn]) -> list[Message]:
    """As at Anthropic, neighbouring messages of the user, or of the assistant, are one turn."""
    last_user = max((place for place, turn in enumerate(turns) if isinstance(turn, UserTurn)), default=-1)
    shown = (turn for place, turn in enumerate(turns) if not _is_blank(turn, is_past=place < last_user))
    messages: list[Message] = []
    for kind, run in groupby(shown, type):
        if kind is SystemTurn:
            messages += [Message("system", _system_text(turn)) for turn in run]
        else:
            content = [block for turn in run for block in _blocks_of(turn)]
            messages += _from_user(content) if kind is UserTurn else [_from_assistant(content)]
    return messages


def change_tools(turns: list[Turn], toolbox: Toolbox) -> None:
    for block in (block for turn in turns for block in _blocks_of(turn)):
        match block:
            case blocks.ToolAdditionBlock(blocks.ToolByDefinition(tool)):
                toolbox.define(tool)
            case blocks.ToolAdditionBlock(blocks.ToolByName(name)):
                toolbox.add(name)
            case blocks.ToolRemovalBlock(blocks.ToolByName(name)):
                toolbox.remove(name)
            case blocks.ToolResultBlock(content=list(found)):
                for reference in found:
                    if isinstance(reference, blocks.ToolReferenceBlock):
                        toolbox.load(reference.tool_name)


def _blocks_of(turn: Turn) -> list[Block]:
    return [*turn.content] if isinstance(turn.content, list) else [TextBlock(turn.content)]


def _is_blank(turn: Turn, *, is_past: bool) -> bool:
    if not isinstance(turn, SystemTurn):
        return False
    return (is_past and turn.clear_at == "next_user_message") or not _system_text(turn)


def _system_text(turn: Turn) -> str:
    return _BILLING_LINE.sub("", text_in(turn.content))


def _from_user(content: list[Block]) -> Iterator[Message]:
    """Results come first, since they have to follow their calls."""
    results = [block for block in content if isinstance(block, blocks.ToolResultBlock)]
    yield from (Message("tool", block.result(), tool_call_id=block.tool_use_id) for block in results)
    if (text := text_in(content)) or not results:
        yield Message("user", text)


def _from_assistant(content: list[Block]) -> Message:
    thoughts = [block.reasoning() for block in content if isinstance(block, blocks.ThinkingBlock)]
    calls = [
        ToolCall(id=block.id, function=FunctionCall(block.name, block.input))
        for block in content
        if isinstance(block, blocks.ToolUseBlock)
    ]
    return Message("assistant", text_in(content), tool_calls=calls, reasoning_content="\n".join(filter(None, thoughts)))
