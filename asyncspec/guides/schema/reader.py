"""Reads a document's keywords, of any draft, into terms that mean exactly the same."""

import sys
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from referencing.exceptions import Unresolvable
from referencing.jsonschema import lookup_recursive_ref

from asyncspec.guides.schema.document import Document, is_nullable
from asyncspec.guides.schema.formats import FORMATS
from asyncspec.guides.schema.patterns import read_pattern
from asyncspec.guides.schema.problems import KeywordProblem
from asyncspec.guides.schema.terms import (
    ANY,
    NOTHING,
    Array,
    Contains,
    Either,
    Kinds,
    Members,
    Not,
    Number,
    Object,
    Properties,
    Subschema,
    Term,
    Text,
    Values,
    both,
    either,
    exact,
    freeze,
    negated,
    only,
)

if TYPE_CHECKING:
    from referencing._core import Resolver

MAX_ROUTES = 256  # combinations of branches that can reach one unevaluatedProperties or unevaluatedItems
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_TYPES = {"null", "boolean", "integer", "number", "string", "array", "object"}
_SIZES: dict[str, type[Text | Array | Object]] = {"Length": Text, "Items": Array, "Properties": Object}

KeywordId = tuple[int, str]  # a schema object's id, and a keyword of it
Route = tuple[Term, tuple["_Scope", ...]]  # a condition, and the schema objects that then apply to the same value


class Reader:
    """Leaves out the keywords in `dropped`, and reports the malformed ones to `refuse`, which may raise.

    With `closed`, an empty `properties` or a `patternProperties` also counts as the list of an object's keys.
    """

    def __init__(
        self,
        document: Document,
        dropped: set[KeywordId],
        refuse: Callable[[KeywordProblem], None],
        closed: bool = False,
    ) -> None:
        self.closed = closed
        self.document = document
        self.dropped = dropped
        self.refuse = refuse
        self._dynamic = any(f'"{keyword}"' in document.text for keyword in REFERENCES[1:])
        self._subschemas: dict[tuple[int, tuple[str, ...]], Subschema] = {}

    def root(self) -> Term:
        return self.read(self.document.schema, self.document.resolver())

    def read(self, schema: Any, resolver: "Resolver[Any]") -> Term:
        if isinstance(schema, bool):
            return ANY if schema else NOTHING
        _expect(schema, dict, "a schema: an object or a boolean")
        scope = tuple(dict.fromkeys(uri for uri, _ in resolver.dynamic_scope())) if self._dynamic else ()
        if (id(schema), scope) not in self._subschemas:
            self._subschemas[id(schema), scope] = Subschema(schema, lambda: _Scope(self, schema, resolver).term())
        return (self._subschemas[id(schema), scope],)


class _Scope:
    """One schema object. Its methods raise ValueError at a malformed keyword."""

    def __init__(self, reader: Reader, schema: dict[str, Any], resolver: "Resolver[Any]") -> None:
        self.reader = reader
        self.dialect = reader.document.dialect
        self.schema = schema
        self.resolver = resolver
        keywords = self.dialect.keywords(schema)
        self.keywords = {name: keywords[name] for name in keywords if (id(schema), name) not in reader.dropped}

    def term(self) -> Term:
        term = ANY
        for keyword, value in self.keywords.items():
            if self.dialect.knows(keyword):
                try:
                    term += self.read_keyword(keyword, value)
                except ValueError as error:
                    self.reader.refuse(KeywordProblem(self.schema, keyword, str(error)))
        return either(term, (Kinds(frozenset(["null"])),)) if is_nullable(self.schema) else term

    def read_keyword(self, keyword: str, value: Any) -> Term:
        match keyword:
            case "type":
                return _read_type(value)
            case "enum" | "const":
                values = _expect(value, list, "an array") if keyword == "enum" else [value]
                return (Values(tuple(dict.fromkeys(map(freeze, values)))),)
            case "$ref" | "$dynamicRef" | "$recursiveRef":
                return self.reader.read(*self.follow(keyword))
            case "allOf":
                return sum(self.children(value), ANY)
            case "anyOf":
                return either(*self.children(value))
            case "oneOf":
                return (Either(tuple(self.children(value)), exclusive=True),)
            case "not":
                return negated(self.child(value))
            case "if" if self.keywords.keys() & {"then", "else"}:
                condition, then, otherwise = (self.child(self.keywords.get(name)) for name in ("if", "then", "else"))
                return either(condition + then, negated(condition) + otherwise)
        return self.read_number(keyword, value) or self.read_size(keyword, value) or self.read_content(keyword, value)

    def read_number(self, keyword: str, value: Any) -> Term:
        if keyword == "multipleOf":
            if _number(value) <= 0:
                raise ValueError("must be greater than 0")
            return (Number(step=_number(value)),)
        if keyword in ("minimum", "exclusiveMinimum"):
            return (Number(low=(_number(value), keyword != "minimum")),)
        if keyword in ("maximum", "exclusiveMaximum"):
            return (Number(high=(_number(value), keyword == "maximum")),)
        return ANY

    def read_size(self, keyword: str, value: Any) -> Term:
        if sized_type := _SIZES.get(keyword[3:]):
            return (sized_type(least=_count(value)) if keyword.startswith("min") else sized_type(most=_count(value)),)
        return ANY

    def read_content(self, keyword: str, value: Any) -> Term:
        match keyword:
            case "pattern":
                return (_matching(value),)
            case "format" if isinstance(value, str) and value in FORMATS:
                return (_matching(FORMATS[value]),)
            case "items" | "prefixItems":
                prefix, rest = self.dialect.split_items(self.keywords)
                return (Array(prefix=tuple(self.children(prefix)), rest=self.child(rest)),)
            case "contains":
                counts = self.keywords if self.dialect.draft >= 2019 else {}
                most = _count(counts["maxContains"]) if "maxContains" in counts else None
                count = Contains(term=self.child(value), least=_count(counts.get("minContains", 1)), most=most)
                return (Array(contains=(count,)),)
            case "uniqueItems" if value:
                return (Array(unique=True),)
            case "properties":
                properties = {name: self.child(schema) for name, schema in _entries(value)}
                return (Object(properties=Properties(properties), declares=bool(properties) or self.reader.closed),)
            case "required":
                return (Object(required=_names(value)),)
            case "patternProperties":
                rules = (Members((_matching(source),), self.child(schema)) for source, schema in _entries(value))
                return (Object(every=tuple(rules), declares=self.reader.closed),)
            case "additionalProperties":
                return (Object(every=(Members(self.undeclared_key(), self.child(value)),)),)
            case "propertyNames":
                return (Object(every=(Members(negated(self.child(value)), NOTHING),)),)
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return tuple(self.dependency(name, needed) for name, needed in _entries(value))
            case "unevaluatedProperties" | "unevaluatedItems":
                return either(*(condition + self.unevaluated(keyword, scopes) for condition, scopes in self.routes()))
        return ANY

    def dependency(self, name: str, needed: Any) -> Either:
        then = (Object(required=_names(needed)),) if isinstance(needed, list) else self.child(needed)
        absent = Object(properties=Properties({name: NOTHING}))
        return Either(((absent,), _having(name) + then))

    def undeclared_key(self) -> Term:
        names = tuple(freeze(name) for name, _ in _entries(self.keywords.get("properties", {})))
        sources = (source for source, _ in _entries(self.keywords.get("patternProperties", {})))
        return (*[Not((Values(names),))] * bool(names), *(Not((_matching(source),)) for source in sources))

    def unevaluated(self, keyword: str, scopes: tuple["_Scope", ...]) -> Term:
        """What the keyword asks of the members or items that none of the scopes looks at."""
        value = self.child(self.keywords[keyword])
        if any(keyword in scope.keywords for scope in scopes[1:]):
            return ANY
        if keyword == "unevaluatedProperties":
            if any("additionalProperties" in scope.keywords for scope in scopes):
                return ANY
            return (Object(every=(Members(sum((scope.undeclared_key() for scope in scopes), ANY), value),)),)
        items = [self.dialect.split_items(scope.keywords) for scope in scopes]
        if any(rest is not None for _, rest in items):
            return ANY
        found = [scope.child(scope.keywords["contains"]) for scope in scopes if "contains" in scope.keywords]
        return (Array(prefix=(ANY,) * max(len(prefix) for prefix, _ in items), rest=either(value, *found)),)

    def routes(self) -> list[Route]:
        """Each combination of branches that can apply to the value. `unevaluated*` depends on which is taken."""
        routes: list[Route] = [(ANY, (self,))]
        for options in self.forks():
            if len(routes) * len(options) > MAX_ROUTES:
                raise ValueError(f"depends on more than {MAX_ROUTES} combinations of branches")
            routes = [(both(when, also), scopes + more) for when, scopes in routes for also, more in options]
        return routes

    def forks(self) -> Iterator[list[Route]]:
        """The alternative routes through each keyword that applies subschemas to the same value.

        Where the value need not satisfy a subschema, one of the routes skips it.
        """
        passed_by: Route = (ANY, ())
        for keyword, value in self.keywords.items():
            match keyword if self.dialect.knows(keyword) else None:
                case "$ref" | "$dynamicRef" | "$recursiveRef":
                    target, resolver = self.follow(keyword)
                    yield _Scope(self.reader, target, resolver).routes() if isinstance(target, dict) else [passed_by]
                case "allOf":
                    yield from (self.routes_through(schema, ANY) for schema in _expect(value, list, "an array"))
                case "anyOf":
                    for schema, term in zip(value, self.children(value), strict=True):
                        yield [*self.routes_through(schema, term), passed_by]
                case "oneOf":
                    branches = zip(value, self.children(value), strict=True)
                    yield [route for schema, term in branches for route in self.routes_through(schema, term)]
                case "if":
                    yield [*self.routes_through(value, self.child(value)), passed_by]
                    then = self.routes_through(self.keywords.get("then"), self.child(value))
                    yield then + self.routes_through(self.keywords.get("else"), negated(self.child(value)))
                case "dependentSchemas":
                    for name, schema in _entries(value):
                        yield [*self.routes_through(schema, _having(name)), passed_by]

    def routes_through(self, schema: Any, condition: Term) -> list[Route]:
        if not isinstance(schema, dict):
            return [(condition, ())]
        routes = _Scope(self.reader, schema, self.dialect.enter(self.resolver, schema)).routes()
        return [(both(condition, when), scopes) for when, scopes in routes]

    def follow(self, keyword: str) -> tuple[Any, "Resolver[Any]"]:
        reference = _expect(self.keywords[keyword], str, "a string")
        try:
            recursive = keyword == "$recursiveRef"
            found = lookup_recursive_ref(self.resolver) if recursive else self.resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError):  # the last two: the search met a malformed subschema
            raise ValueError(f"names {reference[:200]!r}, which is not in the schema; nothing is fetched") from None
        return found.contents, found.resolver

    def child(self, schema: Any) -> Term:
        return ANY if schema is None else self.reader.read(schema, self.dialect.enter(self.resolver, schema))

    def children(self, schemas: Any) -> list[Term]:
        return [self.child(schema) for schema in _expect(schemas, list, "an array")]


def _read_type(value: Any) -> Term:
    names = set(_names([value] if isinstance(value, str) else value))
    if not names <= _TYPES:
        raise ValueError(f"names {min(names - _TYPES)[:200]!r}, which is not a JSON type")
    if "integer" in names and "number" not in names:
        return Kinds(frozenset(names - {"integer"} | {"number"})), Number(step=Fraction(1))
    return (Kinds(frozenset(names - {"integer"})),)


def _having(name: str) -> Term:
    return only(Object(required=(name,)))


def _matching(source: Any) -> Text:
    _expect(source, str, "a string")
    try:
        pattern = read_pattern(source)
    except ValueError as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return Text(patterns=((pattern, True),))


def _expect(value: Any, kind: type, what: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"must hold {what}")
    return value


def _entries(value: Any) -> list[tuple[str, Any]]:
    return list(_expect(value, dict, "an object").items())


def _names(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_expect(name, str, "strings") for name in _expect(value, list, "an array")))


def _number(value: Any) -> Fraction:
    """Python writes an absent bound as infinity, which is taken for the largest float."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("must hold a number")
    return exact(value if isinstance(value, int) else min(max(value, -sys.float_info.max), sys.float_info.max))


def _count(value: Any) -> int:
    if _number(value) < 0 or value % 1 != 0:
        raise ValueError("must hold a whole number, 0 or more")
    return int(value)
