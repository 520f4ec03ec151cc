"""A Lark grammar as it is put together."""

from asyncspec.guides.grammars.nodes import count
from asyncspec.guides.signals import Signal


class Builder:
    def __init__(self) -> None:
        self.signals: set[Signal] = set()  # those that the grammar has
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def terminal(self, definition: str) -> str:
        """The name of a terminal with this definition. Equal definitions share one, and so does the lexer."""
        return self._named("J", definition)

    def is_terminal(self, option: str) -> bool:
        return option.startswith("J") and option.isalnum()

    def rule(self, definition: str) -> str:
        return self._named("j", definition)

    def lazy(self, definition: str) -> str:
        """A rule for a terminal that ends at its first match."""
        terminal = self.terminal(definition)
        if ("lazy", terminal) not in self._names:
            self._names["lazy", terminal] = self.reserve()
            self.define(f"{self._names['lazy', terminal]}[lazy]", terminal)
        return self._names["lazy", terminal]

    def reserve(self, prefix: str = "j") -> str:
        """A name to `define` later, for a rule that may lead back to itself."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, definition: str) -> None:
        self._lines.append(f"{name}: {definition}\n")

    def include(self, grammar: str) -> None:
        self._lines.append(grammar)

    def signal(self, signal: Signal) -> str:
        self.signals.add(signal)
        return signal.rule

    def text(self) -> str:
        return "".join(self._lines)

    def _named(self, prefix: str, definition: str) -> str:
        if (prefix, definition) not in self._names:
            self._names[prefix, definition] = self.reserve(prefix)
            self.define(self._names[prefix, definition], definition)
        return self._names[prefix, definition]


def repeated(part: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else part + count(least, most)
