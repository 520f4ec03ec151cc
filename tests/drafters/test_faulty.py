"""Whatever a drafter returns, the answer is the same and the other drafters go on."""

import sys
from decimal import Decimal
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from asyncspec.drafters import calibration
from asyncspec.drafters.cursors import Guess
from tests.cores import Oracle, Scripted


class Incomparable:
    def __hash__(self):
        return 0

    def __eq__(self, other):
        raise RuntimeError("It cannot be compared.")


GUESSES = {
    "unhashable kind": lambda: [Guess(70, 0.01, [])],
    "kind that cannot be compared": lambda: [Guess(70, 0.01, Incomparable())],
    "unhashable token": lambda: [Guess([70], 0.01, None)],
    "NumPy token": lambda: [Guess(np.int64(70), 0.01, None)],
    "truth value as token": lambda: [Guess(True, 0.01, None)],
    "decimal chance": lambda: [Guess(70, Decimal("0.01"), "own")],
    "array of chances": lambda: [Guess(70, np.array([0.01, 0.01]), None)],
    "text as chance": lambda: [Guess(70, "high", None)],
    "look-alike": lambda: [SimpleNamespace(token=70, chance=0.01, kind=None)],
    "raises what is no Exception": lambda: sys.exit(),
    "bare token": lambda: [70],
    "nothing to iterate": lambda: None,
}


class Faulty(Scripted):
    def __init__(self, guesses):
        self.guess = lambda choice, position: guesses()


@pytest.mark.parametrize("name", GUESSES)
def test_a_malformed_guess_harms_nothing(rig, name):
    request = rig.request(max_tokens=36, min_tokens=36)
    [reply] = rig.run(rig.core([Faulty(GUESSES[name]), Oracle(rig, [request])]), [request])
    assert [reply] == rig.baseline(request)
    assert reply.finish.speculation.accepted == {"suffix": 30}


def test_a_drafter_that_always_fails_is_logged_once(rig, caplog):
    class Broken(Faulty):
        def prepare(self, drafts, planner):
            raise RuntimeError

    request = rig.request(max_tokens=36, min_tokens=36)
    assert rig.run(rig.core([Broken(list)]), [request]) == rig.baseline(request)
    assert caplog.messages == ["Broken failed. Replies are unaffected, but may be slower."]


def test_endless_kinds_of_guess_do_not_fill_memory(rig, monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_KINDS", 10)
    kinds = count()
    core = rig.core([Faulty(lambda: [Guess(70, 0.5, next(kinds))])])
    rig.run(core, [rig.request(ignore_eos=True)])
    assert next(kinds) > 100
    assert [len(table._weights) for table in core.speculator._calibrations.values()] == [10]
