"""Both torch samplers against the native one, and against the written definition of the noise."""

import math
import random
from functools import partial
from unittest.mock import patch

import pytest
import torch
from msgspec.structs import replace

from asyncspec.runners.torch.sampler import plain
from asyncspec.types.mask import mask_of
from asyncspec.types.plan import Row, Run, Sampling
from tests.runners.torch.interpreter import interpreting, take_steps
from tests.runners.torch.sampling import KINDS, NAN_TOKEN, VOCAB, Oracle, assert_same, random_steps, scored_rows


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("oracle"))


@pytest.fixture(scope="module", params=["plain", "plain_queued", "interpreted"] + ["cuda"] * torch.cuda.is_available())
def take(request):
    if request.param == "cuda":
        yield partial(take_steps, device="cuda")
    elif request.param == "interpreted":
        pytest.importorskip("triton")
        with interpreting() as process:
            yield lambda *arguments: process.submit(take_steps, *arguments).result()
    else:
        with patch.object(plain, "_is_queued", return_value=request.param == "plain_queued"):
            yield take_steps


def unmasked(plan):
    return [[None] * len(run.rows) for run in plan]


def assert_native(take, oracle, plan, masks=None):
    masks = masks or unmasked(plan)
    ((_, picks),) = take(VOCAB, [(plan, oracle.logits(plan), masks)])
    assert_same(picks, oracle.picks(plan, masks))


def pick(take, logits, keys=(0,), **sampling):
    plan = [Run([0], 0, [0], [Row(key)], Sampling(**sampling)) for key in keys]
    return take(len(logits), [(plan, torch.tensor([logits] * len(plan)), unmasked(plan))])[0][1]


def test_random_steps_give_the_native_samplers_picks(take, oracle):
    steps = list(random_steps(oracle, seed=0, count=40))
    for (plan, _, masks), (tokens, picks) in zip(steps, take(VOCAB, steps), strict=True):
        assert_same(picks, oracle.picks(plan, masks))
        rows = [(run, index) for run, own in enumerate(plan) for index in scored_rows(own)]
        for (run, index), token in zip(rows, tokens, strict=True):
            assert picks[run].tokens[index : index + 1] in ([], [token])


@pytest.mark.parametrize(
    "cut",
    [
        {"top_p": 0.4},
        {"top_k": 7},
        {"min_p": 0.3},
        {"top_k": 3, "top_p": 0.6},
        {"top_k": 30, "top_p": 0.5, "min_p": 0.05},
        {"top_k": 4000, "top_p": 0.3},
    ],
    ids=str,
)
def test_truncation_keeps_what_the_native_sampler_keeps(take, oracle, cut):
    chance, sampling = random.Random(0), Sampling(temperature=1.3, **cut)
    plan = [Run([kind], 0, [kind], [Row(chance.getrandbits(64))], sampling) for kind in range(KINDS // 2)]
    assert_native(take, oracle, plan)


def test_penalties_follow_the_changes_to_each_seat_and_count_the_draft(take, oracle):
    """Every row has the same logits, so it picks the likeliest token that has been penalised least."""
    best = oracle.table[3, :VOCAB].argsort(descending=True, stable=True)[:8].tolist()
    strong = Sampling(frequency_penalty=2.0, presence_penalty=0.5, repetition_penalty=1.2)
    only = [mask_of([3], VOCAB)]

    def run(seat, sampling=strong, forced=None, **changes):
        return Run([3], 0, [seat], [Row(0, forced)], sampling, seat=seat, **changes)

    plans = [
        [run(0, prompt=best[:1], output=best[1:3]), run(1, prompt=[], output=best[:1])],
        [run(1, forced=5, kept_output=1, output=best[1:5])],  # a step without logits
        [run(1, kept_output=5), run(0, kept_output=2, output=best[3:5] * 2), run(2, prompt=best[:4])],
        [run(0, kept_output=1), run(1, Sampling())],
        [run(3, prompt=best[1:2]), run(0, kept_output=1, output=best[:1] + best[2:3])],  # in the line that 1 gave up
    ]
    steps = [(plan, oracle.logits(plan), unmasked(plan)) for plan in plans]
    drafted = replace(run(4, replace(strong, logit_bias={3: 15.0})), tokens=[3] * 12, rows=[Row(0)] * 12)
    steps.append(([drafted], oracle.logits([drafted]), [only + [None] * 11]))
    for (plan, _, masks), (_, picks) in zip(steps, take(VOCAB, steps), strict=True):
        assert_same(picks, oracle.picks(plan, masks))
    assert 1 < len(picks[0].tokens) < 12


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1.0, top_k=5, top_p=0.9, logprobs=2)])
def test_a_row_with_no_possible_token_is_an_error_only_if_it_is_reached(take, oracle, sampling):
    for guess, mask in (NAN_TOKEN, None), (2, mask_of([], VOCAB)):
        plan = [Run([1, guess], 0, [0], [Row(1), Row(2)], sampling)]
        rejecting, accepting = ([[mask_of([first], VOCAB), mask]] for first in (7, guess))
        ((tokens, (picks,)),) = take(VOCAB, [(plan, oracle.logits(plan), rejecting)])
        assert (tokens, picks.tokens) == ([7, -1], [7])
        with pytest.raises(ValueError, match="No token is possible"):
            oracle.picks(plan, accepting)
        with pytest.raises(ValueError, match="No token is possible"):
            take(VOCAB, [(plan, oracle.logits(plan), accepting)])


def test_one_nan_is_an_error(take):
    with pytest.raises(ValueError, match="not numbers"):
        pick(take, [math.inf] + [0.0] * 5000 + [math.nan])


def test_a_temperature_that_makes_the_peak_overflow_is_greedy(take):
    assert pick(take, [1e30, 3e30, 2e30], temperature=1e-10, top_p=0.5)[0].tokens == [1]


def test_a_penalty_never_rules_a_token_out(take):
    plan = [Run([0], 0, [0], [Row(0)], Sampling(repetition_penalty=100.0), prompt=[1])]
    assert take(2, [(plan, torch.tensor([[0.0, -3e38]]), [[mask_of([1], 2)]])])[0][0] == [1]


def test_the_noise_is_the_documented_hash(take):
    """Each token's logit cancels its noise, but for a lead that only noise exact to that much lets win."""

    def mix(x):
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    def noise(key, token):
        hashed = mix((mix(token ^ key % 2**32) + (key >> 32)) % 2**32)
        uniform = (torch.tensor(hashed, dtype=torch.float32) + 0.5).item() / 2**32
        return -math.log(-math.log1p(-uniform))

    for key in 0, 1, 2**31, 2**63 + 12345, 2**64 - 1:  # with key 0, token 0 has the largest noise there is
        logits = [-noise(key, token) for token in range(1500)]
        for leader in logits.index(min(logits)), logits.index(max(logits)):
            led = [logit + 1e-5 * (token == leader) for token, logit in enumerate(logits)]
            assert pick(take, led, [key], temperature=1.0)[0].tokens == [leader]


def test_the_lower_id_wins_a_tie_and_an_impossible_token_is_no_alternative(take):
    (picks,) = pick(take, [-1.0, 2.0, -0.0, 2.0, 0.0, -math.inf, -1.0, -3.0], logprobs=20)
    assert picks.tokens == [1]
    assert [token for token, _ in picks.logprobs[0].top] == [1, 3, 2, 4, 0, 6, 7]


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 0.0}, {"top_p": 0.2}, {"min_p": 1.0}])
def test_tokens_that_tie_with_a_kept_one_are_kept(take, cut):
    assert {picks.tokens[0] for picks in pick(take, [1.9, 2.0, 1.9, 2.0], range(12), temperature=1.0, **cut)} == {1, 3}


@pytest.mark.parametrize(("fourth", "share"), [(1.15, 0.5945), (1.1499, 0.6557)])
def test_top_p_is_a_share_of_the_top_k_and_their_ties(take, fourth, share):
    """`share` is the first token's, of the mass of the first three and any that tie with the third."""
    logits = [3.0, 2.0, 1.15, fourth, 1.1499, 1.1499, 1.0]
    for top_p, kept in (share - 0.005, {0}), (share + 0.005, {0, 1}):
        found = pick(take, logits, range(8), temperature=1.0, top_k=3, top_p=top_p)
        assert {picks.tokens[0] for picks in found} == kept


def test_logits_whose_columns_are_apart_give_the_same_picks(take, oracle):
    plan = [Run([kind], 0, [kind], [Row(kind)], Sampling(temperature=1.0, logprobs=1)) for kind in range(3)]
    ((_, picks),) = take(VOCAB, [(plan, oracle.logits(plan).T.contiguous().T, unmasked(plan))])
    assert_same(picks, oracle.picks(plan, unmasked(plan)))
