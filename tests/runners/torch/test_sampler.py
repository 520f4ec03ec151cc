"""The torch sampler against the native one, and against the written definition of the noise."""

import math
import random

import pytest
import torch

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners.cpu.runner import NativeRunner
from asyncspec.runners.torch import sampler
from asyncspec.types.config import EngineConfig
from asyncspec.types.plan import Row, Run, Sampling
from tests.runners.torch.driving import PAGES, VOCAB, assert_same_picks, random_step, start

KEYS = [0, 1, 2**31, 2**63 + 12345, 2**64 - 1]


def test_the_torch_sampler_picks_the_native_samplers_tokens(tiny_model, monkeypatch):
    monkeypatch.setattr(sampler, "_CHUNK_LOGITS", 448 * 7)
    native = NativeRunner(Checkpoint(tiny_model), EngineConfig(model=tiny_model, quantization="none", threads=1), VOCAB)
    native.allocate(PAGES)
    runner, chance = start(tiny_model), random.Random(0)
    for _ in range(150):
        assert_same_picks(runner, native, *random_step(chance))


def test_the_noise_is_the_documented_hash():
    def mix(x):
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    def noise(key, token):
        hashed = mix((mix(token ^ key % 2**32) + (key >> 32)) % 2**32)
        return -math.log(-math.log1p(-(hashed + 0.5) / 2**32))

    expected = torch.tensor([[noise(key, token) for token in range(500)] for key in KEYS])
    torch.testing.assert_close(sampler.gumbel(KEYS, 500, torch.device("cpu")), expected, atol=1e-4, rtol=0)


def pick(logits, key=0, **sampling):
    run = Run([0], 0, [0], [Row(key)], Sampling(**sampling))
    return sampler.Sampler(len(logits), torch.device("cpu")).pick([run], torch.tensor([logits]), [[None]])[1]()[0]


def test_the_lower_id_wins_a_tie():
    picks = pick([-1.0, 2.0, -0.0, 2.0, 0.0, -1.0, -3.0], logprobs=20)
    assert picks.tokens == [1]
    assert [token for token, _ in picks.logprobs[0].top] == [1, 3, 2, 4, 0, 5, 6]


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 0.0}, {"top_p": 0.2}, {"min_p": 1.0}])
def test_tokens_that_tie_with_a_kept_one_are_kept(cut):
    assert {pick([1.9, 2.0, 1.9, 2.0], key, temperature=1.0, **cut).tokens[0] for key in range(40)} == {1, 3}
