"""A surface as data, and the file that records it.

A surface maps each owner (a function, a command, an object in a reply) to its items. An item is one word:

    name            an argument, attribute, flag, field or label
    name=value      the same, with its default
    name:value      one of the values that it takes
    name#2          its position

In the file, `## section` opens a section, and owners with the same items stand together above one indented list.
"""

import textwrap
from collections import defaultdict
from pathlib import Path

FILE = Path(__file__).with_name("surface.txt")


def new_surface():
    return defaultdict(set)


def missing(recorded, found):
    """What was recorded and is not found, as sorted lines. A name that has gained a default is still there."""
    lines = []
    for owner, items in recorded.items():
        present = found.get(owner, set())
        present = present | {item.partition("=")[0] for item in present}
        lines += [f"{owner} -> {item}" for item in items - present]
    return sorted(lines)


def add_fields(surface, owner, value, *, opaque=(), enumerated=()):
    """Adds the fields of plain data by path: not those under `opaque` names, and values only of `enumerated` ones."""
    if isinstance(value, list):
        for element in value:
            add_fields(surface, f"{owner}[]", element, opaque=opaque, enumerated=enumerated)
    elif isinstance(value, dict):
        for name, inner in value.items():
            surface[owner].add(name)
            if name in enumerated and isinstance(inner, str | int):
                surface[owner].add(f"{name}:{inner}")
            if name not in opaque:
                add_fields(surface, f"{owner}.{name}", inner, opaque=opaque, enumerated=enumerated)


def load():
    sections = {}
    for block in FILE.read_text().split("\n\n"):
        if block.startswith("## "):
            section = sections[block.removeprefix("## ")] = {}
        else:
            owners, _, items = block.partition("\n    ")
            section |= {owner: set(items.split()) for owner in owners.splitlines()}
    return sections


def save(sections):
    blocks = []
    for name, surface in sections.items():
        blocks.append(f"## {name}")
        owners_of = defaultdict(list)
        for owner, items in sorted(surface.items()):
            owners_of[" ".join(sorted(items))].append(owner)
        for items, owners in owners_of.items():
            if lines := textwrap.wrap(items, 116, break_long_words=False, break_on_hyphens=False):
                blocks.append("\n".join([*owners, *(f"    {line}" for line in lines)]))
    FILE.write_text("\n\n".join(blocks) + "\n")
