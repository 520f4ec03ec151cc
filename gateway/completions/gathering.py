"""A choice's events, gathered compactly for a reply that is not streamed."""

from array import array
from collections.abc import Iterable

from msgspec.structs import replace

from asyncspec.types.events import Event, Logprob, Source


class PackedLogprobs:
    """Twelve bytes for each token and alternative, a tenth of what the objects take."""

    def __init__(self, logprobs: Iterable[Logprob] = ()) -> None:
        self._tokens, self._values, self._ends = array("i"), array("d"), array("i")
        self.extend(logprobs)

    def extend(self, logprobs: Iterable[Logprob]) -> None:
        for own in logprobs:
            tokens, values = zip((own.token, own.logprob), *own.top, strict=True)
            self._tokens.extend(tokens)
            self._values.extend(values)
            self._ends.append(len(self._tokens))

    def unpacked(self) -> list[Logprob]:
        logprobs, start = [], 0
        for end in self._ends:
            own, *top = zip(self._tokens[start:end], self._values[start:end], strict=True)
            logprobs.append(Logprob(*own, top))
            start = end
        return logprobs


class Gathered:
    def __init__(self, first: Event, prompt_logprobs: PackedLogprobs | None) -> None:
        self._last = first
        self._prompt_logprobs = prompt_logprobs
        self._tokens = array("i")
        self._text: list[str] = []
        self._sources: list[Source] = []
        self._logprobs = PackedLogprobs()
        self._rejected = 0

    def add(self, event: Event) -> None:
        self._last = replace(event, prompt_logprobs=None)
        self._tokens.extend(event.tokens)
        self._text.append(event.text)
        self._sources += event.sources
        self._logprobs.extend(event.logprobs or ())
        self._rejected += event.rejected

    def joined(self) -> Event:
        return replace(
            self._last,
            tokens=self._tokens.tolist(),
            text="".join(self._text),
            sources=self._sources,
            rejected=self._rejected,
            logprobs=self._logprobs.unpacked(),
            prompt_logprobs=self._prompt_logprobs and self._prompt_logprobs.unpacked(),
        )
