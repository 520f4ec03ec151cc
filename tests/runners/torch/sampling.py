"""Random steps for a sampler, and the native sampler's answers to them on the very same logits."""

import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from asyncspec.types.mask import mask_of
from asyncspec.types.plan import Row, Run, Sampling
from tests.models import save_tiny_model
from tests.runners.cpu.helpers import native_runner, step

VOCAB = 9001  # three tiles of the kernels, the last of them partly filled
WIDTH = 9100
KINDS = 64  # of rows of logits: token t is followed by kind t % KINDS
NAN_TOKEN = 8999  # is followed by NaNs
DTYPES = torch.float32, torch.bfloat16, torch.float16


class Oracle:
    """The native runner, on a model whose logits are exactly a row of `table`, in any of the three types."""

    def __init__(self, folder):
        spreads = torch.tensor([0.05, 1.0, 2.0, 4.0]).repeat(KINDS // 4)[:, None]
        table = torch.randn(KINDS, WIDTH, generator=torch.Generator().manual_seed(0)) * spreads
        table[::3] = table[::3].round()  # many ties, at the peak too
        table[1::5] -= 20
        self.table = table.mul(1024).round().div(1024).bfloat16().float()

        settings = {"vocab_size": WIDTH, "num_hidden_layers": 1, "rms_norm_eps": 1e-60, "tie_word_embeddings": False}
        model = save_tiny_model(folder, hidden_size=KINDS, **settings)
        weights = {name: torch.zeros_like(old) for name, old in load_file(folder / "model.safetensors").items()}
        weights["model.embed_tokens.weight"] = torch.eye(KINDS)[torch.arange(WIDTH) % KINDS] * 8  # of norm 1
        weights["model.embed_tokens.weight"][NAN_TOKEN] = 0  # which the norm divides by 0
        weights["model.norm.weight"] += 1
        weights["lm_head.weight"] = self.table.T.contiguous() / 8
        save_file(weights, folder / "model.safetensors")
        self._runner = native_runner(model, vocab_size=VOCAB, quantization="none")

    def picks(self, plan, masks):
        return step(self._runner, plan, masks)

    def logits(self, plan, dtype=torch.float32, gap=0):
        """Rows are `gap` elements apart, and the first starts that far into its memory."""
        tokens = [run.tokens[index - len(run.rows)] for run in plan for index in scored_rows(run)]
        tokens = torch.tensor(tokens, dtype=torch.int64)
        logits = torch.full((len(tokens), gap + WIDTH), torch.nan, dtype=dtype)[:, gap:]
        return logits.copy_(self.table[tokens % KINDS].masked_fill((tokens == NAN_TOKEN)[:, None], torch.nan))


def random_sampling(chance, favourites):
    options = {
        "top_k": [1, 2, 5, 40, 3000, 10**6],
        "top_p": [0.0, 0.2, 0.5, 0.9],
        "min_p": [0.01, 0.5, 1.0],
        "presence_penalty": [-1.0, 1.5],
        "frequency_penalty": [-0.5, 2.0],
        "repetition_penalty": [0.5, 1.7],
        "logit_bias": [
            {favourites[0]: 9.0},
            {token: chance.uniform(-5, 9) for token in [*favourites, *chance.sample(range(WIDTH), 70)]},
        ],
        "logprobs": [0, 3, 20],
    }
    chosen = {name: chance.choice(values) for name, values in options.items() if chance.random() < 0.35}
    if chosen.get("logprobs") == 3 and favourites[0] % 2:
        chosen["logprob_tokens"] = favourites
    return Sampling(temperature=chance.choice([0.0, 0.0, 1e-42, 0.6, 1.0, 1.0, 2.5]), **chosen)


class Sequence:
    """Takes steps in one seat. Its few favourite tokens recur, so penalties count and drafts often agree."""

    def __init__(self, chance, seat):
        self.chance, self.seat, self.written = chance, seat, 0
        self.favourites = chance.sample(range(NAN_TOKEN), 3)
        self.sampling = random_sampling(chance, self.favourites)

    def step(self):
        chance, favourites = self.chance, self.favourites
        tokens = chance.choices(favourites, k=chance.randint(1, 4))
        count = chance.choice([0, 1, len(tokens), len(tokens)])
        following = [*tokens, favourites[0]][len(tokens) - count + 1 :]
        forced = [chance.choice([None] * 7 + [token, token, favourites[1]]) for token in following]
        run = Run(tokens, 0, [self.seat], [Row(chance.getrandbits(64), token) for token in forced], self.sampling)
        if count and self.sampling.penalised:
            kept = chance.choice([self.written, self.written, chance.randint(0, self.written)])
            prompt = [] if kept else [favourites[2], favourites[2], WIDTH - 1, *chance.sample(range(VOCAB), 2000)]
            output = chance.choices([*favourites[:2], WIDTH - 2], k=chance.randint(0, 3))
            run, self.written = replace(run, prompt=prompt, output=output, kept_output=kept), kept + len(output)
        allowed = [None, favourites, favourites, chance.sample(range(VOCAB), 900)]
        masks = [tokens and mask_of(tokens, VOCAB) for tokens in chance.choices(allowed, k=count)]
        return replace(run, seat=self.seat), masks


def random_steps(oracle, seed, count):
    """(plan, logits, masks) for each step. Sequences sit steps out, change places in the plan, and are replaced."""
    chance = random.Random(seed)
    sequences = [Sequence(chance, seat) for seat in range(6)]
    for _ in range(count):
        seat = chance.randrange(len(sequences))
        sequences[seat] = Sequence(chance, seat)
        plan, masks = zip(*(each.step() for each in chance.sample(sequences, chance.randint(1, 6))), strict=True)
        yield list(plan), oracle.logits(plan, chance.choice(DTYPES), chance.choice([0, 1, 12])), list(masks)


def assert_same(found, expected):
    def split(picks):
        entries = [[(entry.token, entry.logprob), *entry.top] for run in picks for entry in run.logprobs]
        ids = [[token for token, _ in entry] for entry in entries]
        values = np.array([value for entry in entries for _, value in entry])
        return [(run.tokens, len(run.logprobs)) for run in picks], ids, values

    (*ids, values), (*expected_ids, expected_values) = split(found), split(expected)
    assert ids == expected_ids
    assert values == pytest.approx(expected_values, abs=2e-5)


def scored_rows(run):
    """The indices, in `run.rows`, of the rows that need logits."""
    return [index for index, row in enumerate(run.rows) if row.forced is None or run.sampling.logprobs is not None]
