import pytest

from asyncspec.drafters.sources.prediction import PredictionDrafter
from asyncspec.drafters.sources.reference import TokenBytes

EDITS = {
    "unchanged": lambda tokens: tokens,
    "replaced": lambda tokens: [*tokens[:50], 5, 6, 7, *tokens[53:]],
    "inserted": lambda tokens: [*tokens[:50], *range(100, 130), *tokens[50:]],
    "deleted": lambda tokens: tokens[:50] + tokens[56:],
    "preamble": lambda tokens: tokens[6:],
    "moved": lambda tokens: tokens[60:] + tokens[:60],
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_prediction_finds_its_place_again_after_an_edit(rig, edit):
    params = {"max_tokens": 120, "min_tokens": 120}
    [baseline] = rig.baseline(rig.request(**params))
    request = rig.request(prediction=EDITS[edit](baseline.tokens), **params)
    [reply] = rig.run(rig.core([PredictionDrafter(TokenBytes(rig.tokenizer.pieces))], guesses=15), [request])
    assert reply == baseline
    assert reply.finish.speculation.accepted["prediction"] >= 100
