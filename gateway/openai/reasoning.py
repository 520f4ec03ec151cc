"""Which of a reply's tokens are reasoning: to count them, and to hide them from a client that wants none."""

from msgspec.structs import replace

from asyncspec.chat.prompt import ChatPrompt
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.events import Event


class ReasoningTokens:
    """For one choice. The token that completes the closing marker is the last of them."""

    def __init__(self, prompt: ChatPrompt, tokenizer: Tokenizer) -> None:
        self.count = 0
        self._pieces = tokenizer.pieces
        markers = prompt.framing.markers
        self._closing = markers.closing.encode()
        self._openings = [text.encode() for text in markers.spellings(markers.opening)]
        self._state = prompt.framing.reasoning
        self._text = b""  # from the start while the reasoning is optional, and then only its end
        self._held: list[Event] = []  # those that may have begun the opening marker

    def take_from(self, event: Event) -> Event | None:
        """The event without them, or None if it lies within the reasoning. Its text stays whole, for the parser."""
        if self._state == "optional":
            self._held.append(event)
            self._text += b"".join(self._pieces[token] for token in event.tokens)
            if self._text.startswith(tuple(self._openings)):
                self._state = "begun"
            elif event.finish or not any(opening.startswith(self._text) for opening in self._openings):
                self._state = "none"
            else:
                return None
            event, self._text = _joined(self._held), b""
        if self._state == "none":
            return event
        for taken, token in enumerate(event.tokens, 1):  # one by one, since the marker may fall inside a step
            self.count += 1
            self._text = self._text[-len(self._closing) :] + self._pieces[token]
            if self._closing in self._text:
                self._state = "none"
                logprobs = event.logprobs and event.logprobs[taken:]
                rest = replace(event, tokens=event.tokens[taken:], sources=event.sources[taken:], logprobs=logprobs)
                return rest if rest.tokens else None
        return None


def _joined(events: list[Event]) -> Event:
    """The last, with the tokens of them all."""
    last = events[-1]
    return replace(
        last,
        tokens=[token for event in events for token in event.tokens],
        sources=[source for event in events for source in event.sources],
        logprobs=None if last.logprobs is None else [entry for event in events for entry in event.logprobs or ()],
    )
