"""Whether a parameter that has no quotes is a string, which only its schema can tell.

The parser has the schema as the client wrote it, and no time to solve it. So this reads the plain keywords alone, and
the grammar offers only what will be read back as it was meant.
"""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from asyncspec.types.constraint import Schema

Kinds = frozenset[str]  # JSON Schema's names of types
_ANY = frozenset(["string", "number", "integer", "boolean", "null", "array", "object"])
_BY_CLASS = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_MAX_DEPTH = 32
# Where a string may stand as well, text that looks like this is the other kind of value.
_SCALARS = {
    "integer": r"-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "boolean": "[tT]rue|[fF]alse",
    "null": "null|None",
}
_BRACKETS = {"array": "[", "object": "{"}


def kind_of(value: object) -> str:
    return _BY_CLASS.get(type(value), "number")


def scalar_regex(kinds: Kinds) -> str:
    return "|".join(regex for kind, regex in _SCALARS.items() if kind in kinds)


def brackets(kinds: Kinds) -> str:
    return "".join(bracket for kind, bracket in _BRACKETS.items() if kind in kinds)


def parameter_kinds(root: Schema, key: str | None) -> Kinds:
    """`key` is None for a parameter that the schema does not name."""
    known: dict[tuple[int, bool], Kinds | None] = {}

    def walk(node: Any, is_value: bool, depth: int) -> Kinds | None:
        """None if the schema says nothing. It is that of the value, or of the object that holds the parameter."""
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return None
        if (id(node), is_value) not in known:
            known[id(node), is_value] = None
            said = [*_stated(node)] if is_value else [_any([walk(one, True, depth + 1) for one in _members(node, key)])]
            for part in _resolved(root, node.get("$ref")), *_listed(node.get("allOf")):
                said.append(walk(part, is_value, depth + 1))
            for keyword in "anyOf", "oneOf":
                branches = [walk(branch, is_value, depth + 1) for branch in _listed(node.get(keyword))]
                said.append(None if is_value and None in branches else _any(branches))
            if sets := [kinds for kinds in said if kinds is not None]:
                known[id(node), is_value] = _ANY.intersection(*sets)
        return known[id(node), is_value]

    return walk(root, False, 0) or _ANY


def _stated(node: dict[str, Any]) -> Iterator[Kinds | None]:
    names = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    values = [node["const"]] if "const" in node else _listed(node.get("enum"))
    for kinds in {name for name in names if isinstance(name, str)}, set(map(kind_of, values)):
        if kinds:
            yield frozenset(kinds | {"integer"} if "number" in kinds else kinds)


def _members(node: dict[str, Any], key: str | None) -> list[Any]:
    named, patterns = node.get("properties"), node.get("patternProperties")
    if isinstance(named, dict) and key in named:
        return [named[key]]
    return [*(patterns.values() if isinstance(patterns, dict) else ()), node.get("additionalProperties")]


def _any(sets: list[Kinds | None]) -> Kinds | None:
    return frozenset().union(*filter(None, sets)) or None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _resolved(root: Any, reference: Any) -> Any:
    if not isinstance(reference, str) or not re.match("#(/|$)", reference):
        return None
    for part in unquote(reference).split("/")[1:]:
        members = {str(place): item for place, item in enumerate(root)} if isinstance(root, list) else root
        root = members.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
    return root
