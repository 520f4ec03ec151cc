"""Object cases as llguidance can enforce them: named keys in order, then free keys in groups that do not overlap."""

from collections.abc import Container, Iterator
from itertools import combinations, islice

from llguidance import LLMatcher
from msgspec import Struct
from msgspec.structs import replace

from asyncspec.guides.schema.cases import intersect
from asyncspec.guides.schema.patterns.tree import ANY_TEXT, Node, TooComplexError, choice
from asyncspec.guides.schema.problems import OnNarrow
from asyncspec.guides.schema.solver import SubsetSolver
from asyncspec.guides.schema.terms import ANY, NOTHING, Array, Members, Object, Properties, Term, Text, Values, both

MAX_LAYOUTS = 64
KEY_KEYWORDS = ("patternProperties", "propertyNames", "additionalProperties")


class Layout(Struct, frozen=True):
    named: dict[str, Term]
    required: tuple[str, ...]
    free: dict[str | None, Term] = {}  # by the keys' pattern; None is any key
    needs_free: bool = False  # needs a free key; two cannot be demanded, as a reply could repeat one key
    most_free: int | None = None


class ObjectPlanner:
    """Turns an object case into layouts.

    llguidance cannot enforce `some` or a bound on the number of named keys, so each choice of keys is a layout.
    """

    def __init__(self, solver: SubsetSolver, on_narrow: OnNarrow) -> None:
        self.solver = solver
        self.on_narrow = on_narrow

    def layouts(self, obj: Object) -> list[Layout]:
        found = list(islice(self._layouts(obj), MAX_LAYOUTS + 1))
        if len(found) > MAX_LAYOUTS:
            self.on_narrow(("minProperties", "maxProperties"), f"is met by the first {MAX_LAYOUTS} choices of keys")
        return found[:MAX_LAYOUTS]

    def _layouts(self, obj: Object) -> Iterator[Layout]:
        self.solver.work_limit.spend()
        if obj.some:
            if not self.solver.superset.is_empty_case(obj):
                for extended in self._with_wanted_member(replace(obj, some=obj.some[1:]), obj.some[0]):
                    yield from self._layouts(extended)
            return
        obj = self._name_listed_keys(obj)
        named = {name: self.solver.member_term(obj, name) for name in obj.properties}
        layout = Layout(named, obj.required, self._free(obj, closed=obj.declares))
        if obj.least <= len(obj.required) and obj.most is None:
            yield layout
        elif obj.fits(max(obj.least, len(obj.required))):
            yield from self._count(obj, layout)

    def _with_wanted_member(self, obj: Object, wanted: Members) -> Iterator[Object]:
        """A case for each key that could be the wanted member: first the named keys, then made-up ones."""
        names = [
            name for name in obj.properties | dict.fromkeys(obj.required) if self.solver.rule_applies(wanted, name)
        ]
        for name in names:
            yield _with_member(obj, name, wanted.value)
        for name in self._new_keys(obj, wanted):
            self.on_narrow((), "needs a key that the schema does not name, so one is made up")
            yield _with_member(obj, name, wanted.value)

    def _new_keys(self, obj: Object, wanted: Members) -> Iterator[str]:
        for group in self.solver.superset.key_groups(obj, wanted.key):
            if not self.solver.superset.is_empty(both(group.value, wanted.value)):
                yield from self._listed_keys(group)
                try:
                    name = self.solver.strings.example(self._language(group))
                except TooComplexError:
                    continue
                yield from [] if name is None else [name]

    def _name_listed_keys(self, obj: Object) -> Object:
        """Makes a property of each required key, and of each that `propertyNames` lists."""
        groups = self.solver.superset.key_groups(obj) if any(rule.key for rule in obj.every) else []
        names = [*obj.properties, *obj.required, *(name for group in groups for name in self._listed_keys(group))]
        return replace(obj, properties=Properties(dict.fromkeys(names, ANY) | obj.properties))

    def _listed_keys(self, group: Members) -> list[str]:
        return [name for case in self.solver.cases(group.key) if isinstance(case, Values) for _, name in case.allowed]

    def _language(self, group: Members, besides: Container[str] = ()) -> Node:
        texts = [case for case in self.solver.cases(group.key) if isinstance(case, Text) and case.fits(case.least)]
        texts = [replace(text, excluded=tuple(name for name in text.excluded if name not in besides)) for text in texts]
        return choice(*map(self.solver.strings.key_language, texts))

    def _names_safe_to_match(self, obj: Object, group: Members) -> set[str]:
        """Named keys that the group's pattern may match without harm. Excluding a name from a pattern is slow.

        llguidance never offers a named key as a free one. But if a pattern matches the name, it applies the group's
        value to that property too, which is harmless only if the property already requires as much.
        """
        if group.value and any(isinstance(case, Array | Object) for case in self.solver.cases(group.value)):
            return set()
        value = set(group.value)
        return {
            name for name in obj.properties if name.isprintable() and value <= {*self.solver.member_term(obj, name)}
        }

    def _free(self, obj: Object, *, closed: bool) -> dict[str | None, Term]:
        """The value of each group of free keys, by the group's pattern.

        Beside named keys it always uses a pattern. Under `additionalProperties`, llguidance would take "\\u0061" for
        a free key, though it is the named key "a".
        """
        free: dict[str | None, Term] = {}
        for group in self.solver.superset.key_groups(obj, closed=closed):
            try:
                if not obj.properties and self._language(group) == ANY_TEXT:
                    free[None] = group.value
                elif pattern := self._pattern(obj, group):
                    self._confirm_disjoint([*filter(None, free), pattern])
                    free[pattern] = group.value
            except TooComplexError:
                self.on_narrow(KEY_KEYWORDS, "is too complex, so some of the keys that it allows are not offered")
        return free

    def _pattern(self, obj: Object, group: Members) -> str | None:
        """The pattern for the group's keys, or None if all are named: llguidance would start one and get stuck."""
        safe_names = self._names_safe_to_match(obj, group)
        pattern, longest = self.solver.strings.pattern(self._language(group, safe_names))
        if safe_names and longest <= max(map(len, safe_names)):
            pattern, longest = self.solver.strings.pattern(self._language(group))
        return pattern if longest >= 0 else None

    def _confirm_disjoint(self, patterns: list[str]) -> None:
        """Raises TooComplexError unless llguidance can prove, within its own limit, that the patterns are disjoint."""
        if len(patterns) > 1:
            self.solver.work_limit.spend_on_automaton(len(patterns) * sum(map(len, patterns)) // 4)
            schema = {"type": "object", "patternProperties": dict.fromkeys(patterns, False)}
            if LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema)):
                raise TooComplexError

    def _count(self, obj: Object, layout: Layout) -> Iterator[Layout]:
        """llguidance counts only free keys, so the optional named ones are counted by listing the choices."""
        spare = [name for name in layout.named if name not in obj.required]
        optional = [name for name in spare if not self.solver.superset.is_empty(layout.named[name])]
        missing = max(obj.least - len(obj.required), 0)
        room = None if obj.most is None else obj.most - len(obj.required)
        bare = layout.named | dict.fromkeys(spare, NOTHING)
        if optional and layout.free and room:
            self.on_narrow(("maxProperties",), "is met by offering optional properties or other keys, but not both")
        if optional and missing <= len(optional):
            for offered in combinations(optional, len(optional) if room is None else min(room, len(optional))):
                named = bare | {name: layout.named[name] for name in offered}
                for chosen in combinations(offered, missing):
                    yield Layout(named, obj.required + chosen, layout.free if room is None else {})
            if not layout.free or missing > 1:
                return
        if missing <= 1:
            free = layout.free or (self._free(obj, closed=False) if missing else {})
            if free or not missing:
                yield Layout(bare, obj.required, free, bool(missing), room)
        elif (name := next(iter(optional), None) or next(self._new_keys(obj, Members(ANY, ANY)), None)) is not None:
            if not optional:
                self.on_narrow(("minProperties",), "is met with made-up keys, since free keys could repeat")
            yield from self._layouts(_with_member(obj, name, ANY))


def _with_member(obj: Object, name: str, value: Term) -> Object:
    merged = intersect(obj, Object(properties=Properties({name: value}), required=(name,)))
    assert isinstance(merged, Object)
    return merged
