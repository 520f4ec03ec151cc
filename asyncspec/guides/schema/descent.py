"""Runs a jsonschema validator without recursion into the value, so that the value may nest to any depth.

Where the library would descend into an array or object that holds others, or follow a reference on any, it is told that
all is well and the visit is put off. Its caller is run again if a visit then fails. Each visit is made once, however
many branches of the schema lead to it, so the work is linear in the value.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import attrs
from jsonschema import ValidationError

_MAX_PATH = 64  # keys and indexes that an error keeps, from the outside in

Key = tuple[int, int, tuple[str, ...]]  # the ids of a schema and a value, and the scope of dynamic references
Visit = tuple[Key, Any, Any]  # with the validator for that schema, and the value
Failure = tuple[str, tuple[str | int, ...]]  # a message and a path


class Array(list[Any]):
    """The library quotes the value in every error, even of a branch that does not matter. So quoting is made cheap."""

    identity = 0  # the same for equal values
    nests = False  # whether it holds an array or object

    def __repr__(self) -> str:
        return "an array"


class Object(dict[str, Any]):
    identity = 0
    nests = False

    def __repr__(self) -> str:
        return "an object"


_CONTAINERS = Array, Object


def identity(value: Any) -> tuple[Any, ...]:
    """Equal for the values that JSON Schema calls equal, among those of one Descent."""
    return (value.identity,) if isinstance(value, _CONTAINERS) else (value, isinstance(value, bool))


class Descent:
    """One check of one value."""

    def __init__(self, value: Any) -> None:
        self.values = 0
        self.characters = 0  # of strings and keys
        self.put_off: list[Visit] = []  # by the visit in progress
        self._results: dict[Key, Failure | None] = {}
        self._visited: Any = None
        containers: list[Array | Object] = []
        self._root = self._adopt(value, containers)
        for container in containers:  # grows as they are found
            found = len(containers)
            if isinstance(container, Array):
                container[:] = [self._adopt(item, containers) for item in container]
            else:
                container.update({key: self._adopt(member, containers) for key, member in container.items()})
                self.characters += sum(map(len, container))
            container.nests = len(containers) > found
        known: dict[object, int] = {}
        for container in reversed(containers):
            if isinstance(container, Array):
                container.identity = known.setdefault(tuple(map(identity, container)), len(known))
            else:
                members = frozenset(zip(container, map(identity, container.values()), strict=True))
                container.identity = known.setdefault(members, len(known))

    def first_error(self, validator: Any) -> ValidationError | None:
        results = self._results
        root: Key = 0, 0, ()
        # A visit comes with what it found the last time, and the visits that this took for granted.
        stack: list[tuple[Visit, Failure | None, list[Visit]]] = [((root, validator, self._root), None, [])]
        while stack:
            visit, failure, assumed = stack.pop()
            key, validator, value = visit
            if key in results:
                continue
            if not assumed or any(results[other] for other, _, _ in assumed):
                self._visited, self.put_off = value, []
                error = next(validator.iter_errors(value), None)
                failure = None if error is None else (error.message, tuple(islice(error.path, _MAX_PATH)))
                if self.put_off:
                    stack += [(visit, failure, self.put_off), *((other, None, []) for other in self.put_off)]
                    continue
            results[key] = failure
        return next(_errors(results[root]), None)

    def puts_off(self, value: Any, schema: Any, *, by_reference: bool) -> bool:
        if not isinstance(value, _CONTAINERS) or not isinstance(schema, dict):
            return False
        return by_reference or (value.nests and value is not self._visited)

    def errors(self, validator: Any, resolver: Any, value: Any, schema: Any, path: Any) -> Iterator[ValidationError]:
        """What a visit has found, or nothing if it is still to be made."""
        # A dynamic reference looks for the outermost match, so an address that comes again deeper down adds nothing.
        addresses = [address for address, _ in resolver.dynamic_scope()]
        scope = tuple(dict.fromkeys(reversed(addresses)))[::-1]
        key = id(schema), id(value), scope
        if key not in self._results:
            if len(scope) < len(addresses):
                resolver = attrs.evolve(resolver, previous=type(resolver._previous)(scope))
            self.put_off.append((key, validator.evolve(schema=schema, _resolver=resolver), value))
        return _errors(self._results.get(key), *() if path is None else (path,))

    def _adopt(self, value: Any, containers: list[Array | Object]) -> Any:
        self.values += 1
        if isinstance(value, str):
            self.characters += len(value)
        elif isinstance(value, list | dict):
            value = Array(value) if isinstance(value, list) else Object(value)
            containers.append(value)
        return value


def _errors(failure: Failure | None, *path: str | int) -> Iterator[ValidationError]:
    if failure:
        yield ValidationError(failure[0], path=(*path, *failure[1]))
