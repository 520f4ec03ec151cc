"""Where calls begin in free text. The guide, the parser and the final check all ask here, so they agree."""

import re
from bisect import bisect_left
from collections.abc import Iterable

from asyncspec.types.constraint import ToolCalls
from asyncspec.types.format import ID, INDEX, NAME, Markers

START = b"\n"  # stands for the start of the reply; the rest of a trigger has no whitespace
_JSON_START = b'{"name"'


def squeezed(text: str | bytes) -> bytes:
    return b"".join((text.encode() if isinstance(text, str) else text).split())


def call_heads(calls: ToolCalls) -> list[bytes]:
    """Each way to start calls, up to the arguments or an id, without whitespace."""
    starts = (_before_id(form.opening + form.head) for form in calls.formats)
    return list(dict.fromkeys(squeezed(start.replace(NAME, tool.name)) for start in starts for tool in calls.tools))


def call_triggers(calls: ToolCalls) -> dict[bytes, bytes]:
    """Each trigger, with a spelling of it that the grammar has."""
    triggers = {squeezed(form.marker): form.marker.encode() for form in calls.formats if form.marker}
    unmarked = call_heads(ToolCalls(calls.tools, [form for form in calls.formats if not form.marker]))
    if any(head.startswith(_JSON_START) for head in unmarked):  # so that a name which is not offered is corrected
        triggers[START + _JSON_START] = _JSON_START
    return triggers | {head: head for head in unmarked}


def starts_with_calls(text: str, calls: ToolCalls, markers: Markers) -> bool | None:
    """For a reply that is either calls or a constrained answer. None if it is too early to tell."""
    start, silent, heads = squeezed(text), list(map(squeezed, markers.silent)), call_heads(calls)
    while marker := next(filter(start.startswith, silent), None):
        start = start.removeprefix(marker)
    if start.startswith(tuple(heads)):
        return True
    return None if any(text.startswith(start) for text in heads + silent) else False


def _before_id(text: str) -> str:
    return text.partition(ID)[0].partition(INDEX)[0]


class Triggers:
    """Texts to look for, whitespace aside."""

    def __init__(self, texts: Iterable[bytes]) -> None:
        self.texts = sorted(texts)
        firsts = bytes({text[0] for text in self.texts})
        self._first = re.compile(b"[%s]" % re.escape(firsts) if firsts else b"(?!)")

    def scan(self, seen: bytes, data: bytes) -> tuple[bytes, int | None]:
        """`seen` is the start of a trigger that the text has ended with.

        Returns the same after `data` and None, or else a whole trigger and where it ends in `data`.
        """
        at = 0
        while at < len(data):
            if not seen:
                if not (found := self._first.search(data, at)):
                    break
                at = found.start()
            seen, at = seen + data[at : at + 1].strip(), at + 1
            while seen and not (text := self._continuing(seen)):
                seen = seen[1:]
            if seen and seen == text:
                return seen, at
        return seen, None

    def split(self, text: str, *, at_start: bool) -> tuple[str, bytes | None, int]:
        """The text before the first trigger, the trigger, and its end; or before what may yet become one, and None."""
        data = text.encode()
        seen, end = self.scan(START * at_start, data)
        start, left = len(data) if end is None else end, len(seen.strip())
        while left:
            start -= 1
            left -= not data[start : start + 1].isspace()
        return data[:start].decode(), None if end is None else seen, len(data[: end or 0].decode())

    def _continuing(self, seen: bytes) -> bytes | None:
        at = bisect_left(self.texts, seen)
        return self.texts[at] if at < len(self.texts) and self.texts[at].startswith(seen) else None
