"""The Outlines back end: its finite-state index, and positions that follow it."""

import json
from typing import Any

import numpy as np
from msgspec import Struct

from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.vocabulary import Vocabulary
from asyncspec.types.mask import Mask

# Each character of whitespace is a state, and each state is a pass over the vocabulary, so indents are kept short.
_WHITESPACE = r" |\n[ \t]{0,12}"
# Keywords that are hidden from Outlines and enforced by llguidance alone. Outlines is very slow with counts (a
# maxLength of 20 takes over a minute), and it does not escape patterns for JSON.
_LEFT_TO_THE_EXACT_GUIDE = {"minLength", "maxLength", "minItems", "maxItems", "pattern", "allOf", "$defs"}


class Index(Struct, frozen=True):
    """Outlines' index as flat int32 arrays, which come from the sandbox without being parsed. State 0 is the start.

    State `s` allows the sorted `tokens[offsets[s]:offsets[s + 1]]`, and each leads to its entry in `targets`.
    """

    offsets: list[int]
    tokens: memoryview
    targets: memoryview

    def edges(self, state: int) -> tuple[np.ndarray, np.ndarray]:
        start, end = 4 * self.offsets[state], 4 * self.offsets[state + 1]
        return np.frombuffer(self.tokens[start:end], np.int32), np.frombuffer(self.targets[start:end], np.int32)


def schema_regex(schema: dict[str, Any], whitespace: str | None, *, padded: bool) -> str:
    """Raises ValueError if Outlines cannot express the schema."""
    from outlines_core.json_schema import build_regex_from_schema  # type: ignore[import-untyped]

    simplified = _for_outlines(schema, schema.get("$defs", {}))
    regex: str = build_regex_from_schema(json.dumps(simplified), f"(?:{whitespace or _WHITESPACE})?")
    return rf"[ \n]{{0,2}}(?:{regex})" if padded else regex


def build_index(regex: str, pieces: list[bytes], eos_ids: list[int]) -> Index:
    """`pieces` is empty for special tokens. Raises ValueError if Outlines cannot express the regex."""
    import outlines_core  # type: ignore[import-untyped]

    ids_by_piece: dict[bytes, list[int]] = {}
    for token, piece in enumerate(pieces):
        if piece:
            ids_by_piece.setdefault(piece, []).append(token)
    # Without the anchor, a match hides every longer one: "a|ab" would allow only "a".
    index = outlines_core.Index(f"(?:{regex})$", outlines_core.Vocabulary(eos_ids[0], ids_by_piece))

    states = [index.get_initial_state()]
    numbers = {states[0]: 0}
    offsets, tokens, targets = [0], bytearray(), bytearray()
    for state in states:  # grows as states are reached
        allowed = sorted((index.get_allowed_tokens(state) or []) + eos_ids[1:] * index.is_final_state(state))
        reached = [index.get_next_state(state, token) for token in allowed]
        for target in sorted(set(reached) - numbers.keys() - {None}):
            numbers[target] = len(states)
            states.append(target)
        offsets.append(offsets[-1] + len(allowed))
        tokens += np.array(allowed, np.int32).tobytes()
        targets += np.array([numbers.get(target, 0) for target in reached], np.int32).tobytes()
    return Index(offsets, memoryview(tokens), memoryview(targets))


def _for_outlines(schema: Any, definitions: dict[str, Any], within: tuple[str, ...] = ()) -> Any:
    """A prepared schema without references, and without the keywords that are left to llguidance.

    Raises ValueError for a schema that Outlines would accept but serve with some valid values missing.
    """
    if schema is False:
        return False
    if schema is True or not schema.keys() - {"$defs"}:
        raise ValueError("a value of any type is recursive")
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name in within:
            raise ValueError("the schema is recursive")
        return _for_outlines(definitions[name], definitions, (*within, name))
    if "patternProperties" in schema or ("properties" in schema and schema.get("additionalProperties")):
        raise ValueError("an object has keys that the schema does not list")
    if "prefixItems" in schema and (schema.get("items") or schema.get("minItems") != len(schema["prefixItems"])):
        raise ValueError("a tuple may vary in length")

    simplified = {keyword: value for keyword, value in schema.items() if keyword not in _LEFT_TO_THE_EXACT_GUIDE}
    for keyword, value in simplified.items():
        if keyword == "properties":
            simplified[keyword] = {name: _for_outlines(child, definitions, within) for name, child in value.items()}
        elif keyword in ("anyOf", "prefixItems"):
            simplified[keyword] = [_for_outlines(child, definitions, within) for child in value]
        elif keyword in ("items", "additionalProperties"):
            simplified[keyword] = _for_outlines(value, definitions, within)
    return simplified


class IndexPosition(Position):
    """Allows what both the index and an exact guide allow, since Outlines ignores some keywords.

    Should they ever share no token, the exact guide goes on alone.
    """

    def __init__(self, vocabulary: Vocabulary, index: Index, exact: Position, state: int = 0) -> None:
        self._vocabulary = vocabulary
        self._index = index
        self._exact = exact
        self._tokens, self._targets = index.edges(state)
        self._state = state
        self._mask: Mask | None = None

    @property
    def can_end(self) -> bool:
        return self.allows(self._vocabulary.eos_token_id)

    def forced(self) -> int | None:
        return self._exact.forced()

    def mask(self) -> Mask | None:
        if self._mask is None:
            bits = np.zeros(32 * len(self._vocabulary.eos_mask), np.uint8)
            bits[self._tokens] = 1
            exact = self._exact.mask()
            assert exact is not None
            shared = np.packbits(bits, bitorder="little").view(np.uint32) & exact
            self._mask = shared if shared.any() else exact
        return self._mask

    def after(self, token: int) -> Position:
        return self._moved(self._exact.after(token), [token])

    def read(self, data: bytes) -> Position | None:
        exact = self._exact.read(data)
        return exact and self._moved(exact, self._vocabulary.tokenize_by_byte(data))

    def _moved(self, exact: Position, tokens: list[int]) -> Position:
        state = self._state
        for token in tokens:
            allowed, targets = self._index.edges(state)
            at = allowed.searchsorted(np.int32(token))
            if at == len(allowed) or allowed[at] != token:
                return exact
            state = targets.item(at)
        return IndexPosition(self._vocabulary, self._index, exact, state)
