"""Object cases as a guide can offer them: named keys, and free keys in groups that do not overlap."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from asyncspec.guides.schema.cases import intersect
from asyncspec.guides.schema.problems import OnNarrow
from asyncspec.guides.schema.shapes import Group, Layout, Strings
from asyncspec.guides.schema.solver import SubsetSolver
from asyncspec.guides.schema.terms import ANY, Members, Object, Properties, Term, Text, Values, both

MAX_LAYOUTS = 256
KEY_KEYWORDS = ("patternProperties", "propertyNames", "additionalProperties")


class ObjectPlanner:
    """Turns an object case into layouts: one for each choice of the members that meet its `some` rules."""

    def __init__(self, solver: SubsetSolver, on_narrow: OnNarrow) -> None:
        self.solver = solver
        self.on_narrow = on_narrow

    def layouts(self, obj: Object) -> list[Layout]:
        found = list(islice(self._layouts(self._name_listed_keys(obj), ()), MAX_LAYOUTS + 1))
        if len(found) > MAX_LAYOUTS:
            self.on_narrow((), f"is met by the first {MAX_LAYOUTS} choices of keys")
        return found[:MAX_LAYOUTS]

    def _layouts(self, obj: Object, wanted: tuple[Members, ...]) -> Iterator[Layout]:
        """`wanted` has a member without a name for each rule that has been met by one."""
        self.solver.work_limit.spend()
        fixed = len(obj.required) + len(wanted)
        if not obj.fits(max(obj.least, fixed)):
            return
        if not obj.some:
            yield from self._layout(obj, wanted, fixed)
        elif not self.solver.superset.is_empty_case(obj):
            rule, obj = obj.some[0], replace(obj, some=obj.some[1:])
            unnamed = self.solver.superset.key_groups(obj, rule.key)
            for name in filter(partial(self.solver.rule_applies, rule), obj.properties):
                yield from self._layouts(_with_member(obj, name, rule.value), wanted)
            for index, member in [*enumerate(wanted), *((len(wanted), group) for group in unnamed)]:
                met = Members(both(member.key, rule.key), both(member.value, rule.value))
                if not (self.solver.superset.is_empty(met.key) or self.solver.superset.is_empty(met.value)):
                    yield from self._layouts(obj, (*wanted[:index], met, *wanted[index + 1 :]))

    def _layout(self, obj: Object, wanted: tuple[Members, ...], fixed: int) -> Iterator[Layout]:
        superset = self.solver.superset
        named = {name: self.solver.member_term(obj, name) for name in obj.properties}
        groups = tuple(self._group(obj, member, len(wanted)) for member in wanted)
        if any(group.size <= index for index, group in enumerate(groups)):  # earlier ones could take all of its keys
            if all(group.size for group in groups):
                self.on_narrow((), "needs several keys out of too few")
            return
        least, most = max(obj.least - fixed, 0), None if obj.most is None else obj.most - fixed
        closed = obj.declares and not (least and obj.least > sum(not superset.is_empty(t) for t in named.values()))
        members = superset.key_groups(obj, closed=closed) if most != 0 else []
        free = (self._group(obj, member, least + len(wanted)) for member in members)
        required = tuple(filter(set(obj.required).__contains__, named))
        yield Layout(named, required, groups, tuple(group for group in free if group.size), least, most)

    def _name_listed_keys(self, obj: Object) -> Object:
        """Makes a property of each required key, and of each that `propertyNames` lists, even where it is negated."""
        groups = self.solver.superset.key_groups(obj) if any(rule.key for rule in obj.every) else []
        groups += [group for rule in obj.some for group in self.solver.superset.key_groups(obj, rule.key)]
        names = [*obj.properties, *obj.required, *(name for group in groups for name in self._listed_keys(group))]
        return replace(obj, properties=Properties(dict.fromkeys(names, ANY) | obj.properties))

    def _listed_keys(self, group: Members) -> list[str]:
        return [name for case in self.solver.cases(group.key) if isinstance(case, Values) for _, name in case.allowed]

    def _group(self, obj: Object, members: Members, needed: int) -> Group:
        def on_narrow(*_: object) -> None:
            self.on_narrow(KEY_KEYWORDS, "is too complex, so some of the keys that it allows are not offered")

        strings, needed = self.solver.strings, max(needed, 1)
        shapes: list[Strings] = []
        keys: set[str] = set()
        size = 0
        for case in self.solver.cases(members.key):
            if isinstance(case, Text):
                case = replace(case, excluded=tuple(dict.fromkeys([*case.excluded, *obj.properties])))
                for shape in strings.shapes(case, on_narrow):
                    listed = strings.listed(case, needed) if needed > 1 else None
                    shapes.append(shape)
                    keys.update(listed or ())
                    size = max(size, needed if listed is None else len(keys))
        return Group(tuple(shapes), members.value, size)


def _with_member(obj: Object, name: str, value: Term) -> Object:
    merged = intersect(obj, Object(properties=Properties({name: value}), required=(name,)))
    assert isinstance(merged, Object)
    return merged
