"""The final check of a value: the jsonschema library, on the schema as the user wrote it.

Some of the library's keywords are replaced, because they would reject a correct reply or never return. It matches
patterns with Python's backtracking engine and syntax, and it tests `multipleOf` by dividing floats. Its
`uniqueItems` compares every pair.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

import attrs
from jsonschema import Draft7Validator, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import lookup_recursive_ref

from asyncspec.guides.schema.descent import Descent, identity
from asyncspec.guides.schema.document import Dialect, Document, is_nullable
from asyncspec.guides.schema.formats import FORMATS
from asyncspec.guides.schema.patterns import read_pattern
from asyncspec.guides.schema.terms import exact
from asyncspec.types.constraint import Schema
from asyncspec.types.errors import GuideError

# The limits on steps grow with the value and the schema, so only work that multiplies itself reaches them.
BASE_STEPS = 100_000
STEPS_PER_PAIR = 20  # for each pair of a value and a subschema
STEPS_PER_CHARACTER = 2000  # of patterns, and one more for each character of the schema
MAX_MESSAGE = 300  # characters; the library quotes whole values

_SPELLED_AS_IN_DRAFT_7 = ("dependencies", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

Errors = Iterator[ValidationError]
Json = dict[str, Any]


class _Check(Descent):
    """Counts steps, not seconds, so that a reply fares alike under any load."""

    def __init__(self, value: Any, schema_text: str) -> None:
        super().__init__(value)
        self.steps = BASE_STEPS + STEPS_PER_PAIR * self.values * schema_text.count("{")
        self.pattern_steps = (STEPS_PER_CHARACTER + len(schema_text)) * (self.values + self.characters)

    def spend(self, steps: int = 0, pattern_steps: int = 0) -> None:
        self.steps -= steps
        self.pattern_steps -= pattern_steps
        if self.steps < 0 or self.pattern_steps < 0:
            raise TimeoutError


_check: ContextVar[_Check] = ContextVar("check")


class Validator:
    def __init__(self, schema: Schema, relaxed: Collection[str] = ()) -> None:
        """Skips the keywords at the `relaxed` pointers. Raises RequestError if the schema cannot be read."""
        document = Document(schema)
        document.hide(relaxed)
        self._text = document.text
        self._validator = _validator_class(document.dialect)(document.schema, registry=Registry())

    def check(self, value: Any) -> None:
        """Raises GuideError unless the value is valid."""
        check = _Check(value, self._text)
        previous = _check.set(check)
        try:
            error = check.first_error(self._validator)
        except TimeoutError:
            raise GuideError("The reply took too long to check against its schema.") from None
        except (Unresolvable, RecursionError, ArithmeticError, AttributeError, TypeError, ValueError) as cause:
            raise GuideError(f"The reply cannot be checked against its schema: {cause!s:.{MAX_MESSAGE}}.") from None
        finally:
            _check.reset(previous)
        if error is not None:
            raise GuideError(f"The reply breaks its schema at {error.json_path}: {error.message:.{MAX_MESSAGE}}.")


@cache
def _validator_class(dialect: Dialect) -> Any:
    def applicable(schema: Any) -> Iterable[tuple[str, Any]]:
        if check := _check.get(None):
            check.spend(1)
        return dialect.keywords(schema).items()

    def items(validator: Any, _: Any, value: Any, schema: Json) -> Errors:
        prefix, rest = dialect.split_items(schema)
        for index, item in enumerate(value if isinstance(value, list) else ()):
            if (subschema := prefix[index] if index < len(prefix) else rest) is not None:
                yield from validator.descend(item, subschema, path=index)

    def descend(
        validator: Any, instance: Any, schema: Any, path: Any = None, schema_path: Any = None, resolver: Any = None
    ) -> Errors:
        check = _check.get()
        if not check.puts_off(instance, schema, by_reference=resolver is not None):
            errors: Errors = descend_at_once(validator, instance, schema, path, schema_path, resolver)
            return errors
        resolver = resolver or dialect.enter(validator._resolver, schema)
        return check.errors(validator, resolver, instance, schema, path)

    base = dialect.validator_class
    ours = {
        "pattern": _pattern,
        "format": _format,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "unevaluatedProperties": _unevaluated_properties,
        "multipleOf": _multiple_of,
        "uniqueItems": _unique_items,
        "anyOf": _any_of,
        "items": items,
        "additionalItems": lambda *_: None,  # part of `items`
        **{name: Draft7Validator.VALIDATORS[name] for name in _SPELLED_AS_IN_DRAFT_7},
    }
    checks = base.VALIDATORS | {keyword: check for keyword, check in ours.items() if dialect.knows(keyword)}
    made: Any = validators.create(
        meta_schema=base.META_SCHEMA,
        validators={keyword: _unless_nullable(check) for keyword, check in checks.items()},
        type_checker=base.TYPE_CHECKER,
        id_of=base.ID_OF,
        applicable_validators=applicable,
    )
    made.evolve = attrs.evolve  # the library's `evolve` goes back to its stock keywords at every "$schema"
    descend_at_once, made.descend = made.descend, descend
    return made


def _unless_nullable(check: Callable[..., Any]) -> Callable[..., Any]:
    def checked(validator: Any, argument: Any, value: Any, schema: Json) -> Any:
        return None if value is None and is_nullable(schema) else check(validator, argument, value, schema)

    return checked


def _search(source: str, text: str) -> bool:
    check = _check.get()
    return read_pattern(source).search(text, lambda steps: check.spend(pattern_steps=steps))


def _has_format(name: str, text: str) -> bool:
    """Our own patterns are unambiguous, so the faster engine is safe with them."""
    return re.fullmatch(FORMATS[name], text, re.ASCII) is not None


def _pattern(validator: Any, source: str, value: Any, schema: Json) -> Errors:
    if isinstance(value, str) and not _search(source, value):
        yield ValidationError(f"{value!r} does not match {source!r}")


def _format(validator: Any, name: Any, value: Any, schema: Json) -> Errors:
    if isinstance(value, str) and isinstance(name, str) and name in FORMATS and not _has_format(name, value):
        yield ValidationError(f"{value!r} is not a {name}")


def _multiple_of(validator: Any, step: float, value: Any, schema: Json) -> Errors:
    if validator.is_type(value, "number") and (abs(value) == math.inf or exact(value) % exact(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _unique_items(validator: Any, unique: Any, value: Any, schema: Json) -> Errors:
    if unique and isinstance(value, list) and len(set(map(identity, value))) < len(value):
        yield ValidationError("an array has equal items")


def _any_of(validator: Any, branches: list[Any], value: Any, schema: Json) -> Errors:
    """Goes on past a branch that is only assumed to hold, or else each one that fails would cost another run."""
    put_off, holds = _check.get().put_off, False
    for branch in branches:
        before = len(put_off)
        if next(validator.descend(value, branch), None) is None:
            holds = True
            if len(put_off) == before:
                break
    if not holds:
        yield ValidationError(f"{value!r} is not valid under any of the given schemas")


def _pattern_properties(validator: Any, patterns: Json, value: Any, schema: Json) -> Errors:
    for name in value if isinstance(value, dict) else ():
        for source, subschema in patterns.items():
            if _search(source, name):
                yield from validator.descend(value[name], subschema, path=name)


def _additional_properties(validator: Any, subschema: Any, value: Any, schema: Json) -> Errors:
    for name in value if isinstance(value, dict) else ():
        if not _declares(schema, name):
            yield from _other_member(validator, subschema, value, name)


def _unevaluated_properties(validator: Any, subschema: Any, value: Any, schema: Json) -> Errors:
    if not isinstance(value, dict):
        return
    applied = list(_applied(validator, value))
    if any(inner.get("additionalProperties") is not None for inner in applied):
        return
    if any(inner.get("unevaluatedProperties") is not None for inner in applied[1:]):
        return
    for name in value:
        if not any(_declares(inner, name) for inner in applied):
            yield from _other_member(validator, subschema, value, name)


def _other_member(validator: Any, subschema: Any, value: Json, name: str) -> Errors:
    if subschema is False:
        yield ValidationError(f"the key {name!r} is not allowed")
    else:
        yield from validator.descend(value[name], subschema, path=name)


def _declares(schema: Json, name: str) -> bool:
    patterns = schema.get("patternProperties") or ()
    return name in (schema.get("properties") or ()) or any(_search(source, name) for source in patterns)


def _applied(validator: Any, value: Json) -> Iterator[Json]:
    """The validator's schema, then every subschema that applies to the value itself and accepts it."""
    schema = validator.schema
    if not isinstance(schema, dict):
        return
    yield schema
    children = [child for keyword in ("allOf", "anyOf", "oneOf") for child in schema.get(keyword) or ()]
    children += [child for name, child in (schema.get("dependentSchemas") or {}).items() if name in value]
    if schema.get("if") is not None:
        met = validator.evolve(schema=schema["if"]).is_valid(value)
        children += [schema["if"], schema.get("then" if met else "else")]
    inner = [validator.evolve(schema=child) for child in children if child is not None]
    for keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
        if schema.get(keyword) is not None:
            resolver = validator._resolver
            found = lookup_recursive_ref(resolver) if keyword == "$recursiveRef" else resolver.lookup(schema[keyword])
            inner.append(validator.evolve(schema=found.contents, _resolver=found.resolver))
    for child in inner:
        if child.is_valid(value):
            yield from _applied(child, value)
