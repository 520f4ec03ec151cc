"""The sampler against a plain reading of types/plan.py and decoding/noise.py."""

import random

import numpy as np
import pytest

from asyncspec.decoding.noise import row_key
from asyncspec.runners.cpu._native import instruction_sets
from asyncspec.runners.cpu.runner import INSTRUCTION_SET_VARIABLE
from asyncspec.types.mask import mask_of
from asyncspec.types.plan import Row, Run, Sampling
from tests.runners.cpu.helpers import PAGES, log_softmax, native_runner, pages_for, reference_model, step

VOCAB = 395  # the model's is padded to 448
PROMPT = [5, 9, 5, 200]
GREEDY = Sampling()


@pytest.fixture(scope="module", params=instruction_sets())
def runner(request, tiny_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(INSTRUCTION_SET_VARIABLE, request.param)
        return native_runner(tiny_model, vocab_size=VOCAB, quantization="none")


@pytest.fixture(scope="module")
def logits_of(tiny_model):
    return reference_model(tiny_model)


def gumbel(key):
    def mix(x):
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        return x ^ x >> 16

    hashed = mix(mix(np.arange(VOCAB, dtype=np.uint32) ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    return -np.log(-np.log1p(-np.minimum((hashed.astype(np.float32) + 0.5) / 2**32, 1 - 2**-24)))


def reference_pick(logits, sampling, allowed, output, key):
    logits = logits[:VOCAB].copy()
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    for token in {*PROMPT, *output}:
        logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token in set(output):
        logits[token] -= sampling.frequency_penalty * output.count(token) + sampling.presence_penalty
    if allowed:
        logits[~np.isin(np.arange(VOCAB), allowed)] = -np.inf
    if sampling.temperature == 0:
        return int(logits.argmax())
    logits /= sampling.temperature
    kept = np.sort(logits)[::-1][: sampling.top_k or VOCAB]
    chances = np.exp(log_softmax(kept))
    if sampling.top_p < 1:
        chances = chances[: np.searchsorted(chances.cumsum(), sampling.top_p) + 1]
    floor = kept[np.count_nonzero(chances >= sampling.min_p * chances[0]) - 1]
    return int(np.where(logits >= floor, logits + gumbel(key), -np.inf).argmax())


def random_sampling(rng):
    return Sampling(
        temperature=rng.choice([0, 0.05, 0.7, 1, 2]),
        top_k=rng.choice([0, 0, 1, 5, 300, 10**6]),
        top_p=rng.choice([1, 1, 0.9, 0.3, 0]),
        min_p=rng.choice([0, 0, 0.1, 1]),
        presence_penalty=rng.choice([0, 0, 1.5, -2]),
        frequency_penalty=rng.choice([0, 0, 0.7, -2]),
        repetition_penalty=rng.choice([1, 1, 1.8, 0.3]),
        logit_bias={token: rng.uniform(-3, 6) for token in rng.sample(PROMPT, rng.choice([0, 2]))},
        logprobs=rng.choice([None, 2]),
    )


def draft_run(draft, rows, sampling=GREEDY, output=()):
    tokens = [*PROMPT, *output, *draft]
    return Run(tokens, 0, pages_for(len(tokens)), rows, sampling, PROMPT, list(output))


def test_picks_equal_the_reference_under_any_options(runner, logits_of):
    rng = random.Random(0)
    for _ in range(120):
        sampling, output = random_sampling(rng), rng.choices([9, 17, 300], k=rng.randint(0, 3))
        rows = [Row(rng.getrandbits(64)) for _ in range(3)]
        allowed = [rng.sample(range(VOCAB), rng.choice([0, 1, 4, 200])) for _ in rows]
        expected = []
        for row, tokens in zip(rows, allowed, strict=True):
            logits = logits_of(PROMPT + output + expected)[-1]
            expected.append(reference_pick(logits, sampling, tokens, output + expected, row.key))

        masks = [mask_of(tokens, VOCAB) if tokens else None for tokens in allowed]
        (picks,) = step(runner, [draft_run(expected[:-1], rows, sampling, output)], [masks])
        assert picks.tokens == expected, sampling


def test_frequencies_match_the_masked_softmax(runner, logits_of):
    allowed, temperature, steps = list(range(3, VOCAB, 20)), 1.5, 60
    sampling, masks = Sampling(temperature=temperature), [[mask_of(allowed, VOCAB)]] * PAGES
    drawn = []
    for choice in range(steps):
        plan = [Run([7], 0, [page], [Row(row_key(choice, page))], sampling) for page in range(PAGES)]
        drawn += [picks.tokens[0] for picks in step(runner, plan, masks)]

    expected = np.exp(log_softmax(logits_of([7])[0, allowed] / temperature)) * len(drawn)
    counts = np.bincount(drawn, minlength=VOCAB)[allowed]
    assert counts.sum() == len(drawn)
    assert ((counts - expected) ** 2 / expected).sum() < 43.8  # chi-squared, 19 degrees of freedom, p = 0.001


@pytest.mark.parametrize("wrong", [0, 3, 9, 10, 29])
def test_picks_end_at_the_first_that_differs_from_the_draft(runner, wrong):
    chain = list(range(100, 131))
    draft = [0 if i == wrong else token for i, token in enumerate(chain[:-1])]
    rows = [Row(0, forced=token if token % 4 == 3 else None) for token in chain]
    masks = [None if row.forced else mask_of([token], VOCAB) for row, token in zip(rows, chain, strict=True)]

    (picks,) = step(runner, [draft_run(draft, rows)], [masks])
    assert (picks.tokens, picks.logprobs) == (chain[: wrong + 1], [])


def test_logprobs_are_raw_and_never_name_padding(runner, logits_of):
    sampling = Sampling(temperature=0.5, logit_bias={8: 5.0}, repetition_penalty=2, logprobs=1000)
    (picks,) = step(runner, [draft_run([], [Row(1)], sampling)], [[mask_of([8], VOCAB)]])

    expected = log_softmax(logits_of(PROMPT)[-1])
    (logprob,) = picks.logprobs
    assert (logprob.token, logprob.logprob) == (8, pytest.approx(expected[8], abs=1e-4))
    assert [token for token, _ in logprob.top] == np.argsort(-expected[:VOCAB]).tolist()


def test_the_lower_id_wins_a_tie_and_tied_tokens_are_kept(runner):
    def pick(key, **options):
        sampling = Sampling(logit_bias=dict.fromkeys([40, 41, 390], 1e12), **options)  # so large that they round alike
        return step(runner, [draft_run([], [Row(key)], sampling)])[0].tokens[0]

    assert pick(0) == 40
    assert {pick(key, temperature=1e12, top_k=1, top_p=0.1, min_p=1) for key in range(40)} == {40, 41, 390}


@pytest.mark.parametrize("temperature", [1e-6, 1e-30, 1e-44, 1e-300])
def test_a_vanishing_temperature_is_greedy(runner, temperature):
    sampling = Sampling(temperature=temperature, top_p=0.9)
    assert step(runner, [draft_run([], [Row(5)], sampling)]) == step(runner, [draft_run([], [Row(5)])])
