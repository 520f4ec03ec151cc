"""Object shapes as llguidance can enforce them: named keys in order, then free keys in groups that do not overlap."""

from collections.abc import Container, Iterator
from itertools import combinations, islice

from llguidance import LLMatcher
from msgspec import Struct
from msgspec.structs import replace

from asyncspec.guides.schema.losses import Lose
from asyncspec.guides.schema.patterns.tree import ANY_TEXT, Node, TooComplexError, choice
from asyncspec.guides.schema.shapes import meet
from asyncspec.guides.schema.solver import Inner
from asyncspec.guides.schema.terms import ANY, NOTHING, Array, Members, Object, Properties, Term, Text, Values, both

MAX_LAYOUTS = 64
KEY_KEYWORDS = ("patternProperties", "propertyNames", "additionalProperties")


class Layout(Struct, frozen=True):
    named: dict[str, Term]
    required: tuple[str, ...]
    free: dict[str | None, Term] = {}  # by the keys' pattern; None is any key
    needs_free: bool = False  # at least one; more cannot be asked for, since a reply could repeat a key
    most_free: int | None = None


class ObjectPlanner:
    """Meets what llguidance cannot, `some` and the bounds on the count, by listing choices of named keys."""

    def __init__(self, solver: Inner, lose: Lose) -> None:
        self.solver = solver
        self.lose = lose

    def layouts(self, shape: Object) -> list[Layout]:
        found = list(islice(self._layouts(shape), MAX_LAYOUTS + 1))
        if len(found) > MAX_LAYOUTS:
            self.lose(("minProperties", "maxProperties"), f"is met by the first {MAX_LAYOUTS} choices of keys")
        return found[:MAX_LAYOUTS]

    def _layouts(self, shape: Object) -> Iterator[Layout]:
        self.solver.budget.spend()
        if shape.some:
            if not self.solver.outer.is_void(shape):
                for witnessed in self._witnesses(replace(shape, some=shape.some[1:]), shape.some[0]):
                    yield from self._layouts(witnessed)
            return
        shape = self._name_listed_keys(shape)
        named = {name: self.solver.member(shape, name) for name in shape.properties}
        layout = Layout(named, shape.required, self._free(shape, closed=shape.declares))
        if shape.least <= len(shape.required) and shape.most is None:
            yield layout
        elif shape.fits(max(shape.least, len(shape.required))):
            yield from self._count(shape, layout)

    def _witnesses(self, shape: Object, wanted: Members) -> Iterator[Object]:
        """The shape with each key that can be the member asked for: a named one if possible, else a new one."""
        names = [name for name in shape.properties | dict.fromkeys(shape.required) if self.solver.names(wanted, name)]
        for name in names:
            yield _with_member(shape, name, wanted.value)
        for name in self._new_keys(shape, wanted):
            self.lose((), "needs a key that the schema does not name, so one is made up")
            yield _with_member(shape, name, wanted.value)

    def _new_keys(self, shape: Object, wanted: Members) -> Iterator[str]:
        for group in self.solver.outer.key_groups(shape, wanted.key):
            if not self.solver.outer.is_empty(both(group.value, wanted.value)):
                yield from self._listed_keys(group)
                try:
                    name = self.solver.strings.example(self._language(group))
                except TooComplexError:
                    continue
                yield from [] if name is None else [name]

    def _name_listed_keys(self, shape: Object) -> Object:
        """Makes a property of each required key, and of each that `propertyNames` lists."""
        groups = self.solver.outer.key_groups(shape) if any(rule.key for rule in shape.every) else []
        names = [*shape.properties, *shape.required, *(name for group in groups for name in self._listed_keys(group))]
        return replace(shape, properties=Properties(dict.fromkeys(names, ANY) | shape.properties))

    def _listed_keys(self, group: Members) -> list[str]:
        return [name for case in self.solver.cases(group.key) if isinstance(case, Values) for _, name in case.keys]

    def _language(self, group: Members, besides: Container[str] = ()) -> Node:
        texts = [case for case in self.solver.cases(group.key) if isinstance(case, Text) and case.fits(case.least)]
        texts = [replace(text, never=tuple(name for name in text.never if name not in besides)) for text in texts]
        return choice(*map(self.solver.strings.key_language, texts))

    def _harmless_names(self, shape: Object, group: Members) -> set[str]:
        """Named keys that the group's pattern need not leave out, which would be slow.

        llguidance leaves them out itself, but then asks the group's value of them too.
        """
        if group.value and any(isinstance(case, Array | Object) for case in self.solver.cases(group.value)):
            return set()
        value = set(group.value)
        return {name for name in shape.properties if name.isprintable() and value <= {*self.solver.member(shape, name)}}

    def _free(self, shape: Object, *, closed: bool) -> dict[str | None, Term]:
        """Never `additionalProperties` beside a name: llguidance would let "\\u0061" pass as another key than "a"."""
        free: dict[str | None, Term] = {}
        for group in self.solver.outer.key_groups(shape, closed=closed):
            try:
                if not shape.properties and self._language(group) == ANY_TEXT:
                    free[None] = group.value
                elif pattern := self._pattern(shape, group):
                    self._confirm_disjoint([*filter(None, free), pattern])
                    free[pattern] = group.value
            except TooComplexError:
                self.lose(KEY_KEYWORDS, "is too complex, so some of the keys that it allows are not offered")
        return free

    def _pattern(self, shape: Object, group: Members) -> str | None:
        """None if the named keys leave the group no other: llguidance would offer one, and then be stuck."""
        harmless = self._harmless_names(shape, group)
        pattern, longest = self.solver.strings.pattern(self._language(group, harmless))
        if harmless and longest <= max(map(len, harmless)):
            pattern, longest = self.solver.strings.pattern(self._language(group))
        return pattern if longest >= 0 else None

    def _confirm_disjoint(self, patterns: list[str]) -> None:
        """They are, but llguidance must be able to prove it, within a limit of its own."""
        if len(patterns) > 1:
            self.solver.budget.spend_on_automaton(len(patterns) * sum(map(len, patterns)) // 4)
            schema = {"type": "object", "patternProperties": dict.fromkeys(patterns, False)}
            if LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema)):
                raise TooComplexError

    def _count(self, shape: Object, layout: Layout) -> Iterator[Layout]:
        """llguidance counts only free keys, so the optional named ones are counted by listing the choices."""
        spare = [name for name in layout.named if name not in shape.required]
        optional = [name for name in spare if not self.solver.outer.is_empty(layout.named[name])]
        missing = max(shape.least - len(shape.required), 0)
        room = None if shape.most is None else shape.most - len(shape.required)
        bare = layout.named | dict.fromkeys(spare, NOTHING)
        if optional and layout.free and room:
            self.lose(("maxProperties",), "is met by offering optional properties or other keys, but not both")
        if optional and missing <= len(optional):
            for offered in combinations(optional, len(optional) if room is None else min(room, len(optional))):
                named = bare | {name: layout.named[name] for name in offered}
                for chosen in combinations(offered, missing):
                    yield Layout(named, shape.required + chosen, layout.free if room is None else {})
            if not layout.free or missing > 1:
                return
        if missing <= 1:
            free = layout.free or (self._free(shape, closed=False) if missing else {})
            if free or not missing:
                yield Layout(bare, shape.required, free, bool(missing), room)
        elif (name := next(iter(optional), None) or next(self._new_keys(shape, Members(ANY, ANY)), None)) is not None:
            if not optional:
                self.lose(("minProperties",), "is met with made-up keys, since free keys could repeat")
            yield from self._layouts(_with_member(shape, name, ANY))


def _with_member(shape: Object, name: str, value: Term) -> Object:
    merged = meet(shape, Object(properties=Properties({name: value}), required=(name,)))
    assert isinstance(merged, Object)
    return merged
