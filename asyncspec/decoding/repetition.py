"""Notices a reply that has begun to write the same tokens over and over."""

import numpy as np

from asyncspec.types.request import RepetitionDetection


class Repetition:
    def __init__(self, settings: RepetitionDetection) -> None:
        sizes = np.arange(1, settings.max_pattern_size + 1)
        self._recent = np.full(len(sizes), -1)  # tokens, the latest first
        self._matches = np.zeros(len(sizes), int)  # for each size, the latest tokens that equal the one so far back
        self._enough = np.where(sizes < settings.min_pattern_size, np.inf, sizes * (settings.min_count - 1.0))

    def add(self, token: int) -> bool:
        """Whether the reply now ends with some pattern, written often enough in a row."""
        self._matches = (self._matches + 1) * (self._recent == token)
        self._recent[1:], self._recent[0] = self._recent[:-1], token
        return bool((self._matches >= self._enough).any())
