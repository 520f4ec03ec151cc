"""Counts the steps that known replies would take, without running a model."""

from collections.abc import Iterable, Sequence

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.calibration import Calibration
from asyncspec.drafters.draft import Draft
from asyncspec.drafters.drafter import Drafter, start_cursors


def tokens_a_step(replies: Iterable[tuple[Choice, list[int]]], drafters: Sequence[Drafter], guesses: int) -> float:
    """Each choice is new, and gets its tokens. Every step verifies so many guesses, if the drafters have them."""
    calibration, tokens, steps = Calibration(), 0, 0
    for choice, reply in replies:
        cursors = start_cursors(drafters, choice)
        while choice.written < len(reply):
            draft = Draft(choice, guesses, cursors, calibration)
            while draft.next_chance() and draft.extend():
                pass
            for slot, guess, token in zip(draft.slots, [*draft.tokens, None], reply[choice.written :], strict=False):
                if slot.forecast:
                    slot.forecast.score(token)
                cursors.learn(token)
                cursors = cursors.after(token)
                choice.tokens.append(token)
                if guess != token:
                    break
            steps += 1
        tokens += len(reply)
    return tokens / steps
