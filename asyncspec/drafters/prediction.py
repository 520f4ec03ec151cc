"""Guesses from the client's own draft of the reply, and finds its place there again after an edit."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.protocol import Guess, Tip

_ANCHOR = 4  # the most tokens that are compared to find the place
_SURE = 6  # after this many tokens in a row have matched, the place is taken to be right


class Place(NamedTuple):
    position: int  # in the prediction, of the next token
    matched: int  # tokens in a row, just before it
    anchor: int  # the last position that was sure; an edit seldom moves the reply far from it


class Prediction:
    """One choice's progress through its prediction."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.place = Place(0, 1, 0)
        self.followed = 0  # output tokens that `place` accounts for
        self._ends: dict[tuple[int, ...], list[int]] = {}
        for end in range(1, len(tokens)):
            for start in range(max(0, end - _ANCHOR), end):
                self._ends.setdefault(tuple(tokens[start:end]), []).append(end)

    def follow(self, place: Place, output: list[int], new: int) -> Place:
        """The place after the last `new` tokens of `output`."""
        for end in range(len(output) - new + 1, len(output) + 1):
            position, matched, anchor = place
            if position < len(self.tokens) and self.tokens[position] == output[end - 1]:
                place = Place(position + 1, matched + 1, position + 1 if matched + 1 >= _SURE else anchor)
            else:
                place = self._find(output[max(0, end - _ANCHOR) : end], anchor) or Place(position + 1, 0, anchor)
        return place

    def _find(self, recent: list[int], anchor: int) -> Place | None:
        """The longest match of the recent tokens: the first after the anchor, or else the last before it."""
        for start in range(len(recent)):
            if ends := self._ends.get(tuple(recent[start:])):
                return Place(ends[min(bisect_left(ends, anchor + 1), len(ends) - 1)], len(recent) - start, anchor)
        return None


class PredictionDrafter:
    def __init__(self) -> None:
        self._predictions: dict[Choice, Prediction] = {}

    def guess(self, tip: Tip) -> Iterator[Guess]:
        choice = tip.choice
        if not choice.rules.request.prediction:
            return
        prediction = self._follow(choice)
        position, matched, _ = prediction.follow(prediction.place, _recent(choice, 0) + tip.tokens, len(tip.tokens))
        if position < len(prediction.tokens):
            matched = min(matched, 2 * _SURE)
            yield Guess(prediction.tokens[position], "prediction", 1 - 0.8 / (matched + 1), matched)

    def learn(self, choice: Choice) -> None:
        """Nothing to do until the next guess, which catches up."""

    def forget(self, choice: Choice) -> None:
        self._predictions.pop(choice, None)

    def _follow(self, choice: Choice) -> Prediction:
        if choice not in self._predictions:
            self._predictions[choice] = Prediction(choice.rules.request.prediction)
        prediction = self._predictions[choice]
        new = choice.written - prediction.followed
        prediction.place = prediction.follow(prediction.place, _recent(choice, new), new)
        prediction.followed = choice.written
        return prediction


def _recent(choice: Choice, new: int) -> list[int]:
    """The last `new` tokens of output, and enough before them to find a place by."""
    return choice.tokens[max(choice.prompt_length, len(choice.tokens) - new - _ANCHOR) :]
