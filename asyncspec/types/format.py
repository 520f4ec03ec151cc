"""How a model lays out a reply, as plain data. The grammar, the parser and the final check all read the same."""

from typing import Literal

from msgspec import Struct

# These stand in the texts of a CallFormat. A model's own id or number for a call is read, and dropped.
NAME, ID, INDEX = "$name", "$id", "$index"


class Parameters(Struct, frozen=True):
    """Arguments that are written one by one: `before_key KEY after_key VALUE after_value`."""

    before_key: str
    after_key: str
    after_value: str = ""  # if there is one, a string has no quotes and no escapes, and ends here
    separator: str = ""
    typed: dict[str, str] = {}  # by JSON type, what takes the place of `after_key` before a value that is no string


class CallFormat(Struct, frozen=True, kw_only=True):
    """calls = opening call {separator call} closing, where call = head ARGUMENTS tail."""

    head: str
    tail: str = ""
    opening: str = ""
    separator: str | None = ""  # None: a reply ends with its first call
    closing: str = ""
    marker: str = ""  # the start of the first call that announces it; without one, the whole head has to
    parameters: Parameters | None = None  # None: the arguments are one object
    quotes: tuple[str, ...] = ('"',)  # around a string. With a longer one there are no escapes, and keys need none
    sorts_keys: bool = False  # as the template does, so that the model has learnt to

    @property
    def own_quote(self) -> str | None:
        return self.quotes[0] if len(self.quotes[0]) > 1 else None

    @property
    def raw_ending(self) -> str | None:
        """What ends a string that has no escapes."""
        return self.parameters.after_value if self.parameters else self.own_quote

    @property
    def is_json(self) -> bool:
        return self.parameters is None and self.quotes == ('"',)


def json_calls(opening: str = "", closing: str = "", key: str = "arguments", *, listed: bool = False) -> CallFormat:
    """Objects with a name and the arguments under `key`: each between the markers, or one list of them all."""
    head, marker = f'{{"name": "{NAME}", "{key}": ', opening.strip()
    if listed:
        return CallFormat(
            opening=f"{opening}[", head=head, tail="}", separator=", ", closing=f"]{closing}", marker=marker
        )
    return CallFormat(head=opening + head, tail="}" + closing, separator="\n", marker=marker)


class Markers(Struct, frozen=True):
    """What a family writes around its reasoning and its answer."""

    opening: str = ""  # of the reasoning
    closing: str = ""
    answer: str = ""  # opens the answer
    joiner: str = ""  # where each part is a message on a channel of its own, what begins the next message
    others: tuple[str, ...] = ()  # such as the end of the answer

    @property
    def silent(self) -> list[str]:
        """The markers that are no part of the answer's text, and that may come before calls."""
        return [marker for marker in (self.answer, self.joiner, *self.others) if marker]

    def spellings(self, marker: str) -> list[str]:
        """The ways in which the opening of the reasoning or of the answer may be written."""
        spaces = ("", " ", "\n", "\n\n") if marker else ()
        return [joiner + space + marker for joiner in dict.fromkeys(["", self.joiner]) for space in spaces]


class Framing(Struct, frozen=True):
    """What comes before one reply's answer or calls."""

    markers: Markers = Markers()
    reasoning: Literal["none", "optional", "begun"] = "none"  # "optional": only if the reply starts with the opening
    budget: int | None = None  # the tokens of reasoning after which it is closed
    own_line: bool = False  # whether a newline is forced before a forced closing marker
