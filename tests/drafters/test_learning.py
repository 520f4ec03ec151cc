"""The drafter that learns from the target's rows. tests/gateway/commands/test_learn.py has its stored table."""

import math
import random

import pytest
from msgspec.structs import replace

from asyncspec.drafters.sources.learning import LearningDrafter
from asyncspec.drafters.sources.likeliest import LikeliestTable, contexts_of
from asyncspec.types.constraint import Constraint
from asyncspec.types.plan import LIKELIEST, Row, Run, Sampling
from tests.cores import Junk, open_rig
from tests.models import EOS_IDS

ENDLESS = {"logit_bias": dict.fromkeys(EOS_IDS, -100), "max_tokens": 60, "temperature": 0}


def accepted(reply):
    return sum(reply.finish.speculation.accepted.values())


def known(table, contexts):
    return sum(bool(table.get(context)[0]) for context in contexts)


def filled(table):
    size = LikeliestTable.size(1)
    return sum(map(bool, table.data[8::size]))


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_a_run_that_teaches_gets_the_likeliest_tokens_of_every_row_even_after_a_wrong_guess(tiny_model, runner):
    tokens = [5, 6, 7, 8, 9]
    with open_rig(tiny_model, runner=runner, quantization="none") as rig:

        def picks(rows, sampling, **options):
            plan = [Run([9], 0, [1], [Row(0)], Sampling()), Run(tokens, 0, [0], rows, sampling, **options)]
            rig.loaded.runner.forward(plan)
            return rig.loaded.runner.pick([[None], [None] * len(rows)])()

        _, scored = picks([Row(0, token) for token in [7, 8, 9, 3]], Sampling(logprobs=LIKELIEST))
        biased = Sampling(temperature=0.5, logit_bias={100: 50.0})
        other, taught = picks([Row(0), Row(0), Row(0, 9), Row(0)], biased, teaches=True)

    assert (other.likeliest, taught.tokens, taught.likeliest[2]) == ([], [100], [])
    for row in 0, 1, 3:
        expected = {token: math.exp(logprob) for token, logprob in scored.logprobs[row].top}
        assert list(dict(taught.likeliest[row])) == list(expected)
        assert dict(taught.likeliest[row]) == pytest.approx(expected, rel=0.3)  # logprobs count the padding too


def test_a_table_keeps_the_mean_of_its_rows_and_the_likeliest_tokens():
    table = LikeliestTable(64)
    table.add(1, [(10, 0.6), (11, 0.2), (12, 0.1), (13, 0.05)])
    table.add(1, [(11, 0.5), (14, 0.4)])
    seen, tokens = table.get(1)
    assert seen == 2
    assert list(tokens) == [
        (token, pytest.approx(mean, abs=1e-3)) for token, mean in [(11, 0.35), (10, 0.3), (14, 0.2), (12, 0.05)]
    ]


def test_a_full_table_stays_its_size_and_keeps_what_is_frequent():
    table, chance = LikeliestTable(256), random.Random(0)
    frequent = [place << 56 | 1 for place in range(0, 256, 8)]
    for _ in range(50):
        for context in [*frequent * 2, *(chance.getrandbits(64) for _ in range(100))]:
            table.add(context, [(1, 1.0)])
    assert len(table.data) == LikeliestTable.size(256)
    assert known(table, frequent) == len(frequent)


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_what_a_reply_taught_speeds_up_the_next_but_only_within_its_salt(rig, temperature):
    core, options = rig.core([LearningDrafter()]), ENDLESS | {"temperature": temperature}
    first, other, again = (rig.run(core, [rig.request(cache_salt=salt, **options)])[0] for salt in "aba")
    assert first == other == again
    assert accepted(other) == pytest.approx(accepted(first), abs=2)
    assert accepted(again) > accepted(first) + 15


def test_the_picks_own_noise_decides_between_likely_tokens(rig):
    drafter, guessed = LearningDrafter(LikeliestTable(64)), []
    drafter.stored.add(contexts_of([70])[0], [(token, 0.25) for token in (71, 72, 73, 74)])
    even = {"logit_bias": {70: 100.0}, "allowed_token_ids": [71, 72, 73, 74], "temperature": 100, "max_tokens": 2}
    for seed in range(20):
        request = rig.request(seed=seed, committed=[[70]], **even)
        [choice], [reply] = rig.choices(request), rig.baseline(request)
        guessed.append(next(drafter.start(choice).guess(lambda token: True)).token == reply.tokens[0])
    assert sum(guessed) >= 18  # the model's own logits count a little


def test_rejected_rows_are_learnt_from(rig):
    alone, beside_junk = LearningDrafter(), LearningDrafter()
    for drafters in [alone], [beside_junk, Junk()]:
        rig.run(rig.core(drafters), [rig.request(**ENDLESS)])
    assert filled(beside_junk.served) > 2 * filled(alone.served)


def test_nothing_is_learnt_from_a_prompt(rig):
    drafter = LearningDrafter()
    core = rig.core([drafter], rows=8)
    prompt = list(range(100, 140))
    [reply] = rig.run(core, [rig.request(prompt, prompt_logprobs=1, **ENDLESS | {"max_tokens": 3})])
    assert filled(drafter.served) == 2  # one row, under its token alone, and under that as the reply's start
    assert known(drafter.served, [context ^ hash("") % 2**64 for context in contexts_of(reply.tokens[:1])]) == 2


@pytest.mark.parametrize(("after", "learns"), [(None, False), ("~~~", True)])
def test_a_guided_reply_teaches_only_if_it_has_free_text(rig, after, learns):
    drafter, request = LearningDrafter(), rig.request(**ENDLESS)
    guided = replace(request.params, structured_outputs=Constraint(regex="[a-z]{30}", after=after))
    rig.run(rig.core([drafter]), [replace(request, params=guided)])
    assert bool(filled(drafter.served)) == learns
