"""The Outlines back end: its finite-state index, and positions that follow it."""

import numpy as np
from msgspec import Struct

from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.vocabulary import Vocabulary
from asyncspec.types.guide import Cause, Steering
from asyncspec.types.mask import Mask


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


class IndexPosition(Position):
    """Allows what both the index and an exact guide allow, since Outlines ignores some keywords.

    Should they ever share no token, the exact guide goes on alone.
    """

    def __init__(self, vocabulary: Vocabulary, index: Index, exact: Position, state: int = 0) -> None:
        self._vocabulary = vocabulary
        self._index = index
        self._exact = exact
        self._state = state
        self._mask: Mask | None = None

    @property
    def can_end(self) -> bool:
        return self.allows(self._vocabulary.eos_token_id)

    @property
    def steered(self) -> tuple[Steering, ...]:
        return self._exact.steered

    @property
    def in_string(self) -> bool:
        return self._exact.in_string

    def steering(self, cause: Cause) -> Steering:
        return self._exact.steering(cause)

    def forced(self) -> int | None:
        return self._exact.forced()

    def expected(self) -> int | None:
        return self._exact.expected()

    def mask(self) -> Mask | None:
        if self._mask is None:
            bits = np.zeros(32 * len(self._vocabulary.eos_mask), np.uint8)
            tokens, _ = self._index.edges(self._state)
            bits[tokens] = 1
            exact = self._exact.mask()
            assert exact is not None
            shared = np.packbits(bits, bitorder="little").view(np.uint32) & exact
            self._mask = shared if shared.any() else exact
        return self._mask

    def after(self, token: int) -> Position | None:
        exact = self._exact.after(token)
        return exact and self._moved(exact, [token])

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
