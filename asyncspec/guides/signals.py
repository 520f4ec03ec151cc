"""How a JSON grammar talks with the code that follows its text.

A signal is a token that no model has, and that a grammar may take at certain places. So asking whether it may come next
tells the reader what the schema says there, in whichever branches are still possible.
"""

from enum import IntEnum

MANTISSA_DIGITS = 20  # the limit where only an exponent can bring a number within its bounds; no signal marks it


class Signal(IntEnum):
    START = 0  # before a JSON value that stands within other text
    NARROWED = 1  # before a value for which not all that is valid is offered
    DISTINCT = 2  # before an array whose items, or an object whose keys, the reader must keep from repeating
    CAPPED = 3  # after a number that would be allowed more digits by its schema
    REPEAT = 4  # after an item that may equal an earlier one; writing it ends the branches that want them distinct
    REQUIRED = 5  # before a required key that optional ones may precede; writing it rules those out

    @property
    def rule(self) -> str:
        return f"signal_{self.name.lower()}"


def signal_rules(vocabulary_size: int) -> str:
    """Completes a JSON grammar for one vocabulary, whose own tokens the signals follow."""
    return "".join(f"{signal.rule}: <[{vocabulary_size + signal}]>\n" for signal in Signal)
