"""The characters that a constraint spells out. If the vocabulary lacks one, a reply that comes to it cannot go on."""

import json
import re
from typing import Any

from asyncspec.guides.grammars.nodes import Atom, Choice, Lexeme, Node, Not, Repeat, children, text_of
from asyncspec.guides.grammars.patterns import is_character, opened

_ONE_CHARACTER = re.compile(r"/(?:\(\?i:\[)?(?:\\x\{(\w+)\}|([^.]))(?:\]\))?/")


def in_nodes(*nodes: Node) -> set[str]:
    found: set[str] = set()
    work, seen = list(nodes), set()
    while work:
        node = work.pop()
        if node in seen or isinstance(node, Not):
            continue
        seen.add(node)
        if isinstance(node, Lexeme):
            found |= in_schema(json.loads(node.schema.removeprefix("%json"))) if node.schema[:1] == "%" else set()
            work.append(node.pattern)
        elif (text := text_of(node)) is not None:
            found |= set(text)
        elif isinstance(node, Atom):
            if single := _ONE_CHARACTER.fullmatch(node.text):
                found.add(single[2] or chr(int(single[1], 16)))
            elif not node.text.isascii() or r"\x{" in node.text:  # every vocabulary has printable ASCII
                work.append(opened(node) or node)
        elif isinstance(node, Choice) or (isinstance(node, Repeat) and not node.least):
            # A reply can do without a character that is one option among others.
            work += [part for part in children(node) if not is_character(getattr(part, "pattern", part))]
        else:
            work += children(node)
    return found


def in_schema(schema: Any) -> set[str]:
    """Those of its constants and keys, as JSON writes them."""
    if isinstance(schema, list):
        return set().union(*map(in_schema, schema))
    if not isinstance(schema, dict):
        return set()
    fixed = [schema.get("const"), schema.get("enum"), schema.get("required")]
    keys = list(schema["properties"]) if isinstance(schema.get("properties"), dict) else []
    return set(json.dumps([fixed, keys], ensure_ascii=False)) | in_schema(list(schema.values()))
