"""Drives a runner without the engine, and gets the same figures from transformers' own forward pass."""

import random
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners.torch.ranks import ShardedRunner
from asyncspec.runners.torch.runner import TorchRunner
from asyncspec.types.config import EngineConfig
from asyncspec.types.constraint import Constraint
from asyncspec.types.mask import mask_of
from asyncspec.types.plan import Row, Run, Sampling, StateUse, pages_for

VOCAB = 400
PAGES, LIVE, SAVED = 48, 6, 24
LENGTHS = (70, 33, 5, 16)
GEMMA = {"head_dim": 16, "sliding_window": 20, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 5.0}
FLASHINFER_GEMMA = GEMMA | {"head_dim": 64}


def start(folder, device="cpu", vocab_size=VOCAB, **settings):
    config = EngineConfig(model=folder, threads=1, **settings)
    kind = ShardedRunner if config.tensor_parallel_size > 1 else TorchRunner
    runner = kind(Checkpoint(folder), config, vocab_size, device)
    runner.allocate(PAGES, 0, LIVE, SAVED)
    return runner


def random_texts(lengths=LENGTHS):
    chance = random.Random(0)
    return [[chance.randrange(VOCAB) for _ in range(length + 1)] for length in lengths]


def paged_logprobs(runner, texts, chunks=(1, 1, 2, 5, 19)):
    """Each token's logprob after the first, from ragged steps over scattered pages."""
    chance = random.Random(1)
    free = chance.sample(range(PAGES), PAGES)
    pages = [[free.pop() for _ in range(pages_for(len(text)))] for text in texts]
    found = [[] for _ in texts]
    while live := [index for index, text in enumerate(texts) if len(found[index]) < len(text) - 1]:
        chance.shuffle(live)
        plan = []
        for index in live:
            text, first = texts[index], len(found[index])
            end = min(first + chance.choice(chunks), len(text) - 1)
            rows = [Row(0, forced=token) for token in text[first + 1 : end + 1]]
            state = StateUse(index, max(0, first - 1), end - 1) if runner.info.state_bytes else None
            own = pages[index][: pages_for(end)]
            plan.append(Run(text[first:end], first, own, rows, Sampling(logprobs=0), state=state))
        for index, picks in zip(live, step(runner, plan), strict=True):
            found[index] += [entry.logprob for entry in picks.logprobs]
    return torch.tensor([logprob for text in found for logprob in text])


def step(runner, plan):
    runner.forward(plan)
    return runner.pick([[None] * len(run.rows) for run in plan])()


def dense_logprobs(folder, texts, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32, **options)
    found = []
    for text in map(torch.tensor, texts):
        with torch.no_grad():
            logits = model(text[None, :-1], use_cache=False).logits[0]
        found.append(logits.log_softmax(-1).gather(1, text[1:, None])[:, 0])
    return torch.cat(found)


def wander(runner, log_rows, length=52, lives=3, seed=0):
    """Takes sequences through all that `StateUse` allows. Returns their texts, and `paged_logprobs` of those.

    A run may end in guesses, and the next may go back to any row in the log. Each sequence is followed in its live
    state by one that begins from a state that it saved.
    """
    chance = random.Random(seed)
    free, unsaved, finished = chance.sample(range(PAGES), PAGES), chance.sample(range(SAVED), SAVED), []

    def begin(parent=None):
        at, source = chance.choice(parent.saves) if parent and parent.saves else (0, None)
        text, found, pages = (
            (parent.text[: at + 1], parent.found[:at], parent.pages[: at // 16]) if at else ([7], [], [])
        )
        text += chance.choices(range(VOCAB), k=length - at)
        pages += [free.pop() for _ in range(pages_for(length) - len(pages))]
        return SimpleNamespace(text=text, found=found, pages=pages, since=at, source=source, saves=[], parent=parent)

    def next_run(live, each):
        since, right = each.since, len(each.found)
        first = chance.choice([right, right, chance.randint(since, right)])
        sure = min(first + chance.choice([1, 1, 1, 2, 4, 7, 35]), length)
        guesses = chance.choices(range(VOCAB), k=chance.randint(0, min(log_rows - 1, length - sure)))
        end = sure + len(guesses)
        least = max(since, end - log_rows)
        until = max(least, chance.choice([since, first, sure, chance.randint(least, sure)]))
        saves = [(at, unsaved.pop()) for at in range(16, min(until + 1, length), 16) if at > since]
        state = StateUse(live, since, until, each.source, tuple(saves))
        each.since, each.source, each.sure, each.saves = until, None, sure, each.saves + saves
        tokens = each.text[first:sure] + guesses
        rows = [Row(0, forced=token) for token in each.text[first + 1 : end + 1]]
        return Run(tokens, first, each.pages[: pages_for(end)], rows, Sampling(logprobs=0), state=state)

    running = {live: begin() for live in range(lives)}
    while running:
        chosen = chance.sample(sorted(running), chance.randint(1, len(running)))
        plan = [next_run(live, running[live]) for live in chosen]
        for live, run, picks in zip(chosen, plan, step(runner, plan), strict=True):
            each = running[live]
            each.found[run.start :] = [entry.logprob for entry in picks.logprobs[: each.sure - run.start]]
            if each.sure == length:
                finished.append(running.pop(live))
                if not each.parent:
                    running[live] = begin(each)
    return [each.text for each in finished], torch.tensor([logprob for each in finished for logprob in each.found])


def random_step(chance):
    """A plan and its masks. Small masks make drafts agree often, so that later rows are reached."""
    plan, masks = [], []
    for page in range(chance.randint(1, 6)):
        favourites = chance.sample(range(VOCAB), 3)
        tokens = chance.choices(favourites, k=chance.randint(1, 6))
        count = chance.randint(0, len(tokens))
        following = [*tokens, favourites[0]][len(tokens) - count + 1 :]
        rows = [Row(chance.getrandbits(64), token if chance.random() < 0.3 else None) for token in following]
        prompt, output = chance.sample(range(VOCAB), 100), chance.choices(favourites, k=chance.randint(0, 4))
        plan.append(Run(tokens, 0, [page], rows, _random_sampling(chance, favourites), prompt, output))
        choices = [None, mask_of(favourites, VOCAB), mask_of(chance.sample(range(VOCAB), 150), VOCAB)]
        masks.append(chance.choices(choices, k=count))
    return plan, masks


def _random_sampling(chance, favourites):
    options = {
        "top_k": [1, 2, 40, 10**6],
        "top_p": [0.0, 0.5, 0.9],
        "min_p": [0.05, 0.5],
        "presence_penalty": [-1.0, 1.5],
        "frequency_penalty": [-0.5, 2.0],
        "repetition_penalty": [0.5, 1.7],
        "logit_bias": [{favourites[0]: 6.0, favourites[1]: -2.0}],
        "logprobs": [0, 3, 20],
    }
    chosen = {name: chance.choice(values) for name, values in options.items() if chance.random() < 0.35}
    return Sampling(temperature=chance.choice([0.0, 1e-42, 0.6, 1.0, 2.5]), **chosen)


def assert_same_picks(runner, reference, plan, masks):
    def outcome(of):
        of.forward(plan)
        picks = of.pick(masks)()
        entries = [entry for run in picks for entry in run.logprobs]
        values = [value for entry in entries for value in [entry.logprob, *(value for _, value in entry.top)]]
        return (
            [run.tokens for run in picks],
            [(entry.token, {token for token, _ in entry.top}) for entry in entries],
            values,
        )

    *ids, values = outcome(runner)
    *expected_ids, expected_values = outcome(reference)
    assert ids == expected_ids
    assert values == pytest.approx(expected_values, abs=1e-3)


def varied_requests(rig):
    return [
        rig.request("The quick brown fox " * 6, temperature=0, max_tokens=24),
        rig.request(temperature=1.1, top_p=0.9, frequency_penalty=1.0, n=2, max_tokens=24),
        rig.request(temperature=0.8, structured_outputs=Constraint(regex=r"(name=[0-9]{2};){3}")),
    ]


def assert_speculation_changes_nothing(rig, drafters=None):
    """Drafts, batching, chunked prefill and preemption, against each request alone."""
    requests = varied_requests(rig)
    core = rig.core(drafters and drafters(requests), pages=10, rows=24)
    assert rig.run(core, requests) == rig.baseline(*requests)
    counts = core.totals.speculation
    assert 0 < sum(counts.accepted.values()) < sum(counts.drafted.values())
    return counts


def assert_launching_ahead_changes_nothing(rig, monkeypatch):
    """With batching, chunked prefill and preemption. Off a GPU too, the picks are passed on as tensors."""
    runner, plans = rig.loaded.runner, []
    requests = [*varied_requests(rig)[:2], rig.request(n=3, min_tokens=90, max_tokens=90, repetition_penalty=1.5)]
    baseline, forward = rig.baseline(*requests), runner.forward
    monkeypatch.setattr(runner, "info", replace(runner.info, queues=True, chains=True))
    monkeypatch.setattr(runner, "forward", lambda plan: plans.append(plan) or forward(plan))
    core = rig.core(speculation="off", pages=10, rows=24)
    assert rig.run(core, requests, overlap=True) == baseline
    assert core.scheduler.preemptions
    assert sum(plan[0].tokens[0] < 0 for plan in plans) > len(plans) / 2


def assert_parts_only_at_near_ties(replies, baseline, tolerance):
    """For greedy replies with two logprobs."""
    for reply, plain in zip(replies, baseline, strict=True):
        for token, entry in zip(reply.tokens, plain.logprobs, strict=True):
            if token != entry.token:
                assert entry.top[0][1] - entry.top[1][1] < tolerance
                break


def assert_graphs_can_be_launched_ahead(rig, monkeypatch):
    runner, plans = rig.loaded.runner, []
    requests = [rig.request(text, temperature=0, logprobs=2, ignore_eos=True, max_tokens=12) for text in random_texts()]
    baseline, forward = rig.baseline(*requests), runner.forward
    monkeypatch.setattr(runner, "info", replace(runner.info, queues=True, chains=True))
    monkeypatch.setattr(runner, "forward", lambda plan: plans.append(plan) or forward(plan))
    assert_parts_only_at_near_ties(rig.run(rig.core(speculation="off", rows=24), requests, 2, True), baseline, 0.03)
    assert runner._graphs and sum(plan[0].tokens[0] < 0 for plan in plans) > len(plans) / 2
