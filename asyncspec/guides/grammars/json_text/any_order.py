"""An object whose optional keys may come in any order, as llguidance's parametric rules."""

from asyncspec.guides.grammars.json_text.builder import Builder
from asyncspec.guides.signals import Signal

_PARAMETER_BITS = 64


class Progress:
    """What the rules' parameter knows of an object so far, as their conditions ask it.

    From its lowest bit, it counts the fixed members, then the others if their number is bounded, and then has a bit for
    each loose key and for as many optional keys as fit.
    """

    def __init__(self, fixed: int, loose: int, optional: int, least: int, most: int | None) -> None:
        fixed_end = max(fixed.bit_length(), 1)
        others_end = fixed_end + max(least, most or 0).bit_length()
        self.fixed = f"[0:{fixed_end}]"
        self.others = f"[{fixed_end}:{others_end}]" if others_end > fixed_end else None
        self.loose = range(others_end, others_end + loose)
        self.optional = range(self.loose.stop, min(self.loose.stop + optional, _PARAMETER_BITS))

        self.has_required = f"and(eq({self.fixed}, {fixed}), {_all_set(self.loose)})"
        self.has_enough = f"ge({self.others}, {least})" if least else "true"
        self.has_room = "true" if most is None else f"lt({self.others}, {most})" if most else "not(true)"
        self.has_unused = "true" if len(self.optional) < optional else f"not({_all_set(self.optional)})"


class AnyOrder:
    def __init__(self, progress: Progress, comma: str, closing: str, builder: Builder) -> None:
        self._progress = progress
        self._comma = comma
        self._closing = closing
        self._builder = builder

    def write(self, fixed: list[str], loose: list[str], optional: list[str], free: str | None) -> str:
        """The members and the closing brace. Optional members beyond the bits that are left can come again."""
        progress, more = self._progress, self._builder.reserve()
        # Without a condition, llguidance takes the rule for another name of `more`, and drops the increment.
        counted = self._rule([f"{more}::incr({progress.others}) %if ge(_, 0)"]) if progress.others else more

        required = [
            f"{part} {more}::incr({progress.fixed}) %if eq({progress.fixed}, {n})" for n, part in enumerate(fixed)
        ]
        required += [
            f"{part} {more}::set_bit({bit}) %if bit_clear({bit})"
            for bit, part in zip(progress.loose, loose, strict=True)
        ]
        options = [
            f"{part} {counted}::set_bit({bit}) %if and(bit_clear({bit}), {progress.has_room})"
            for bit, part in zip(progress.optional, optional, strict=False)
        ]
        options += [f"{part} {counted}::_ %if {progress.has_room}" for part in optional[len(progress.optional) :]]
        if required:
            signal = self._builder.signal(Signal.REQUIRED)
            options.append(f"{signal}? {self._rule(required)}::_ %if not({progress.has_required})")
        member = self._rule(options)

        if free:
            # Unless they are counted, a run of free members is one part, since each step here makes later ones slower.
            after = counted if progress.others else self._rule(self._going_on(member, progress.has_unused))
            part = free if progress.others else f"{free} ({self._comma} {free})*"
            member = self._rule(
                [f"{member}::_", f"{part} {after}::_ %if and({progress.has_required}, {progress.has_room})"]
            )
        self._rule(self._going_on(member, "true" if free else progress.has_unused), more)
        return f"{member}::0x0"

    def _going_on(self, member: str, any_left: str) -> list[str]:
        progress = self._progress
        return [
            f"{self._comma} {member}::_ %if or(not({progress.has_required}), and({any_left}, {progress.has_room}))",
            f"{self._closing} %if and({progress.has_required}, {progress.has_enough})",
        ]

    def _rule(self, options: list[str], name: str = "") -> str:
        name = name or self._builder.reserve()
        self._builder.define(f"{name}::_", " | ".join(options))
        return name


def _all_set(bits: range) -> str:
    return f"is_ones([{bits.start}:{bits.stop}])" if bits else "true"
