"""Where a reply's tokens came from. It is built from committed tokens alone, so it cannot show a rejected guess."""

import codecs

from msgspec import Struct

from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.events import Event, Source


class TracedToken(Struct):
    id: int
    text: str  # a character that spans tokens belongs to the last of them
    source: Source


class Trace(Struct):
    tokens: list[TracedToken] = []
    rejected: int = 0
    steps: list[int] = []  # how many of the tokens each step committed


class Tracer:
    """Gathers steps until there is an event to carry them: a step that wrote only a marker has no delta."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._trace = Trace()

    def add(self, event: Event) -> None:
        for token, source in zip(event.tokens, event.sources, strict=True):
            piece = b"" if token in self._tokenizer.eos_ids else self._tokenizer.pieces[token]
            self._trace.tokens.append(TracedToken(token, self._decoder.decode(piece), source))
        self._trace.rejected += event.rejected
        self._trace.steps.append(len(event.tokens))

    def take(self) -> Trace:
        trace, self._trace = self._trace, Trace()
        return trace
