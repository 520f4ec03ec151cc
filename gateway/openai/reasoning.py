"""Which of a reply's tokens are reasoning: to count them, and to hide them from a client that wants none."""

from msgspec.structs import replace

from asyncspec.chat.parser import THINK_CLOSING
from asyncspec.chat.prompt import ChatPrompt
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.events import Event


class ReasoningTokens:
    """For one choice. The token that completes the closing marker is the last of them."""

    def __init__(self, prompt: ChatPrompt, tokenizer: Tokenizer) -> None:
        self.count = 0
        self._pieces = tokenizer.pieces
        self._reasoning = prompt.reasoning
        self._tail = b""

    def take_from(self, event: Event) -> Event | None:
        """The event without them, or None if it lies within the reasoning. Its text stays whole, for the parser."""
        if not self._reasoning:
            return event
        marker = THINK_CLOSING.encode()
        for taken, token in enumerate(event.tokens, 1):  # one by one, since the marker may fall inside a step
            self.count += 1
            self._tail = self._tail[-len(marker) :] + self._pieces[token]
            if marker in self._tail:
                self._reasoning = False
                logprobs = event.logprobs and event.logprobs[taken:]
                rest = replace(event, tokens=event.tokens[taken:], sources=event.sources[taken:], logprobs=logprobs)
                return rest if rest.tokens else None
        return None
