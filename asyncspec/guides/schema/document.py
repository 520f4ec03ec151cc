"""A schema as a document: its draft, which keywords count, and where its references lead."""

import json
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jsonschema
from jsonschema_specifications import REGISTRY as METASCHEMAS  # type: ignore[import-untyped]
from msgspec import Struct
from referencing import Specification
from referencing.jsonschema import specification_with

from asyncspec.types.constraint import Schema
from asyncspec.types.errors import RequestError

if TYPE_CHECKING:
    from referencing._core import Resolver

MAX_CHARACTERS = 1_000_000


class Dialect(Struct, frozen=True):
    """A schema that names no known draft is read as 2020-12, with the older spellings of its keywords too."""

    draft: int
    validator_class: Any
    declared: bool = True

    def keywords(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Without nulls, which mean absent, and without what an old draft's `$ref` overrides."""
        if self.draft < 2019 and schema.get("$ref") is not None:
            return {"$ref": schema["$ref"]}
        found = {keyword: value for keyword, value in schema.items() if value is not None or keyword == "const"}
        for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
            if isinstance(found.get(exclusive), bool) and found.pop(exclusive) and bound in found:  # as in draft 4
                found[exclusive] = found.pop(bound)
        if isinstance(found.get("required"), bool):  # draft 3's way to mark a required property; ignored
            del found["required"]
        return found

    def knows(self, keyword: str) -> bool:
        return (
            keyword in self.validator_class.VALIDATORS
            or keyword in ("exclusiveMinimum", "exclusiveMaximum")
            or (keyword == "dependencies" and not self.declared)
        )

    def split_items(self, schema: dict[str, Any]) -> tuple[list[Any], Any]:
        """The schemas of an array's first items, and that of the rest or None."""
        if isinstance(schema.get("items"), list):
            return schema["items"], schema.get("additionalItems")
        return (self.knows("prefixItems") and schema.get("prefixItems")) or [], schema.get("items")

    @property
    def specification(self) -> Specification[Any]:
        return specification_with(self.validator_class.META_SCHEMA["$schema"])

    @property
    def id_keyword(self) -> str:
        return "id" if self.draft == 4 else "$id"

    def enter(self, resolver: "Resolver[Any]", schema: Any) -> "Resolver[Any]":
        """The resolver inside a subschema, whose id may change the base address."""
        if not isinstance(schema, dict) or schema.get(self.id_keyword) is None:
            return resolver
        if not isinstance(schema[self.id_keyword], str):
            raise ValueError(f'holds a schema whose "{self.id_keyword}" is not a string')
        return resolver.in_subresource(self.specification.create_resource(schema))


def is_nullable(schema: dict[str, Any]) -> bool:
    """OpenAPI's way to allow null, whatever the other keywords say."""
    return schema.get("nullable") is True


class _Hidden(dict[str, Any]):
    """A schema that seems to lack some keywords, but still has them for a `$ref` that leads through one."""

    def __init__(self, schema: dict[str, Any], keywords: set[str]) -> None:
        super().__init__({name: value for name, value in schema.items() if name not in keywords})
        self._whole = schema

    def __missing__(self, keyword: str) -> Any:
        return self._whole[keyword]


_UNDECLARED = Dialect(2020, jsonschema.Draft202012Validator, declared=False)
_DIALECTS = {
    "json-schema.org/draft-04/schema": Dialect(4, jsonschema.Draft4Validator),
    "json-schema.org/draft-06/schema": Dialect(6, jsonschema.Draft6Validator),
    "json-schema.org/draft-07/schema": Dialect(7, jsonschema.Draft7Validator),
    "json-schema.org/draft/2019-09/schema": Dialect(2019, jsonschema.Draft201909Validator),
    "json-schema.org/draft/2020-12/schema": Dialect(2020, jsonschema.Draft202012Validator),
}


class Document:
    def __init__(self, schema: Schema) -> None:
        if not isinstance(schema, dict | bool):
            raise RequestError("A schema is an object or a boolean.")
        try:
            self.text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
            self.text.encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The schema cannot be written as JSON: {error}.") from None
        if len(self.text) > MAX_CHARACTERS:
            raise RequestError(f"The schema has {len(self.text)} characters; the limit is {MAX_CHARACTERS}.")
        self.schema: Schema = json.loads(self.text)  # a copy with no shared objects, so `id` identifies a place

        name = str(schema.get("$schema") if isinstance(schema, dict) else "").partition("://")[2].rstrip("#")
        if name == "json-schema.org/draft-03/schema":
            raise RequestError('"$schema" at #/$schema names draft 3; drafts 4 to 2020-12 are supported.')
        self.dialect = _DIALECTS.get(name, _UNDECLARED)

    def resolver(self) -> "Resolver[Any]":
        """Knows this document and the metaschemas, and has no way to retrieve another."""
        keyword = self.dialect.id_keyword
        if isinstance(self.schema, dict) and not isinstance(self.schema.get(keyword, ""), str | None):
            raise RequestError(f'"{keyword}" at #/{keyword} must hold a string.')
        specification = self.dialect.specification if isinstance(self.schema, dict) else Specification.OPAQUE
        resolver: Resolver[Any] = METASCHEMAS.resolver_with_root(specification.create_resource(self.schema))
        return resolver

    def pointer(self, schema: Any, keyword: str) -> str:
        return f"{self._pointers.get(id(schema), '(a metaschema)')}/{keyword}"

    def hide(self, pointers: Collection[str]) -> None:
        """Takes out the keywords at these pointers."""

        def copy(value: Any) -> Any:
            if not isinstance(value, dict):
                return list(map(copy, value)) if isinstance(value, list) else value
            members = {name: copy(member) for name, member in value.items()}
            hidden = {name for name in value if self.pointer(value, name) in pointers}
            if "$ref" in hidden and self.dialect.draft < 2019:  # so are the keywords that it overrides
                hidden |= set(filter(self.dialect.knows, value))
            return _Hidden(members, hidden) if hidden else members

        if pointers:
            self.schema = copy(self.schema)

    @cached_property
    def _pointers(self) -> dict[int, str]:
        pointers = {}
        work: list[tuple[Any, str]] = [(self.schema, "#")]
        while work:
            value, pointer = work.pop()
            if isinstance(value, dict | list):
                pointers[id(value)] = pointer
                for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                    work.append((child, f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}"))
        return pointers
