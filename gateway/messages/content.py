"""A reply's blocks, built from the parser's deltas, with the events that tell of them."""

import secrets
from collections.abc import Iterator

import msgspec

from asyncspec.chat.parser import Delta
from gateway.http.sse import WireEvent
from gateway.messages.reply import ReplyBlock, ReplyText, ReplyThinking, ReplyToolUse
from gateway.messages.signatures import signature_of


class Content:
    def __init__(self, *, displays_thinking: bool) -> None:
        self.blocks: list[ReplyBlock] = []  # those that have ended
        self._displays_thinking = displays_thinking
        self._open: ReplyBlock | None = None  # as it began: it is not changed, since its event may be unsent
        self._pieces: list[str] = []

    def add(self, delta: Delta) -> Iterator[WireEvent]:
        match delta.kind:
            case "call":
                yield from self._start(ReplyToolUse(f"toolu_{secrets.token_hex(12)}", delta.text))
                return
            case "arguments":
                yield self._delta("input_json_delta", partial_json=delta.text)
            case "content":
                if not isinstance(self._open, ReplyText):
                    yield from self._start(ReplyText())
                yield self._delta("text_delta", text=delta.text)
            case "reasoning":
                if not isinstance(self._open, ReplyThinking):
                    yield from self._start(ReplyThinking())
                if self._displays_thinking:
                    yield self._delta("thinking_delta", thinking=delta.text)
        self._pieces.append(delta.text)

    def end_block(self) -> Iterator[WireEvent]:
        text = "".join(self._pieces)
        whole: ReplyBlock
        match self._open:
            case None:
                return
            case ReplyText():
                whole = ReplyText(text)
            case ReplyToolUse(call_id, name):
                whole = ReplyToolUse(call_id, name, _input(text))
            case ReplyThinking():
                shown, hidden = (text, "") if self._displays_thinking else ("", text)
                whole = ReplyThinking(shown, signature_of(hidden))
                yield self._delta("signature_delta", signature=whole.signature)
        yield {"type": "content_block_stop", "index": len(self.blocks)}
        self.blocks.append(whole)
        self._open, self._pieces = None, []

    def _start(self, block: ReplyBlock) -> Iterator[WireEvent]:
        yield from self.end_block()
        self._open = block
        yield {"type": "content_block_start", "index": len(self.blocks), "content_block": block}

    def _delta(self, kind: str, **text: str) -> WireEvent:
        return {"type": "content_block_delta", "index": len(self.blocks), "delta": {"type": kind, **text}}


def _input(arguments: str) -> object:
    """As the model wrote it, so that no number is rounded. It must be an object even if the call was cut."""
    try:
        return msgspec.json.decode(arguments, type=msgspec.Raw)
    except msgspec.DecodeError:
        return {}
