"""A request and its seed decide the answer. Nothing else does."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from asyncspec.types.constraint import Constraint
from asyncspec.types.request import RepetitionDetection
from tests.cores import Junk, Oracle, Raising, open_rig
from tests.models import CORPUS, save_tiny_model

PERSON = {
    "type": "object",
    "required": ["name", "age"],
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "maximum": 99}},
}
CONSTRAINTS = [
    Constraint(json=PERSON),
    Constraint(json=PERSON, backend="outlines"),
    Constraint(json_object=True),
    Constraint(json_object=True, finish_within_budget=True),
    Constraint(regex="a[0-9]{30}|[b-d]+!", finish_within_budget=True),
    Constraint(regex="([a-z][0-9],){8}"),
    Constraint(regex="[a-c]{5}( the dog)+", backend="outlines"),
    Constraint(choice=["the quick brown fox", "the lazy dog", "é🦊語"]),
    Constraint(grammar='start: item+\nitem: "(" /[0-9]+/ ")"'),
]


def is_served(options):
    constraint = options.get("structured_outputs")
    return not (constraint and constraint.finish_within_budget and "repetition_detection" in options)


params = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**64 - 1), "max_tokens": st.integers(8, 60)},
    optional={
        "n": st.integers(1, 3),
        "temperature": st.sampled_from([0, 0.5, 1.2]),
        "top_k": st.sampled_from([1, 5, 50]),
        "top_p": st.sampled_from([0.3, 0.9]),
        "min_p": st.just(0.1),
        "presence_penalty": st.just(1.0),
        "frequency_penalty": st.sampled_from([-1.0, 2.0]),
        "repetition_penalty": st.just(1.3),
        "logit_bias": st.sampled_from([{1: 5.0}, {2: 100.0}, {70: 6.0, 71: 6.0}]),
        "allowed_token_ids": st.just([1, *range(66, 76), 223]),
        "bad_words": st.just(["e", "ff", "ghg", "the dog"]),
        "repetition_detection": st.just(RepetitionDetection(max_pattern_size=3, min_count=3)),
        "min_tokens": st.integers(0, 8),
        "ignore_eos": st.just(True),
        "stop": st.sampled_from(["e", ["the", "ff"]]),
        "stop_token_ids": st.just([70, 71, 300]),
        "logprobs": st.sampled_from([0, 3]),
        "prompt_logprobs": st.just(1),
        "structured_outputs": st.sampled_from(CONSTRAINTS),
    },
).filter(is_served)
prompts = st.builds(lambda text, length: text[:length], st.sampled_from(CORPUS[1:3]), st.integers(1, 100))
loads = st.fixed_dictionaries(
    {
        "pages": st.sampled_from([11, 14, 256]),
        "rows": st.sampled_from([1, 7, 32, 512]),
        "sequences": st.sampled_from([2, 64]),
        "speculation": st.sampled_from(["fixed", "auto"]),
        "guesses": st.sampled_from([1, 5, 16]),
    }
)
DRAFTERS = {
    "usual": lambda rig, requests: None,
    "right": lambda rig, requests: [Oracle(rig, requests)],
    "mostly right": lambda rig, requests: [Oracle(rig, requests, 0.7)],
    "junk": lambda rig, requests: [Junk()],
    "raising": lambda rig, requests: [Raising(), Oracle(rig, requests)],
}


@pytest.fixture(
    scope="module", params=["one thread", pytest.param("three threads", marks=pytest.mark.slow), "draft model"]
)
def loaded_rig(request, tiny_model, tmp_path_factory):
    options = {"threads": 3 if request.param == "three threads" else 1}
    if request.param == "draft model":
        folder = tmp_path_factory.mktemp("draft")
        options["speculative_model"] = save_tiny_model(folder, vocab_size=416, max_position_embeddings=64)
    with open_rig(tiny_model, **options) as rig:
        yield rig


@settings(max_examples=60)
@given(
    st.lists(st.tuples(prompts, params), min_size=1, max_size=4), loads, st.sampled_from([*DRAFTERS]), st.integers(0, 3)
)
def test_every_reply_equals_plain_decoding(rig, loaded_rig, asks, load, drafters, stagger):
    requests = [rig.request(prompt, prediction=range(60, 90), **options) for prompt, options in asks]
    baseline = rig.baseline(*requests)
    core = loaded_rig.core(DRAFTERS[drafters](rig, requests), **load)
    assert loaded_rig.run(core, requests, stagger) == baseline
    # Now from the prefix cache and the shared suffixes, and with each step launched before the last is reported.
    assert loaded_rig.run(core, requests, overlap=True) == baseline


class Chaining:
    """Adds references to picks to the native runner, whose arithmetic leaves no room for near-ties."""

    def __init__(self, runner):
        self.runner, self.info, self.chained = runner, replace(runner.info, chains=True), 0

    def forward(self, plan):
        def resolved(tokens):
            self.chained += min(tokens, default=0) < 0
            return [token if token >= 0 else self.picks[~token].tokens[0] for token in tokens]

        self.runner.forward([replace(run, tokens=resolved(run.tokens), output=resolved(run.output)) for run in plan])

    def pick(self, masks):
        self.picks = self.runner.pick(masks)()
        return self.picks.copy


@settings(max_examples=80)
@given(st.lists(st.tuples(prompts, params), min_size=1, max_size=4), loads, st.lists(st.booleans()), st.integers(0, 3))
def test_launching_ahead_changes_no_reply(rig, asks, load, drafting, stagger):
    requests = [rig.request(prompt, **options) for prompt, options in asks]
    requests += [rig.request(seed=1, max_tokens=70, ignore_eos=True, frequency_penalty=1.0, n=2)]
    core = rig.core([Oracle(rig, requests, 0.7)], **load | {"speculation": "auto"})
    core.runner, drafting = Chaining(core.runner), iter(drafting)
    core._overlap.rests = lambda: not next(drafting, False)
    assert rig.run(core, requests, stagger, overlap=True) == rig.baseline(*requests)
    assert core.runner.chained or any(request.params.structured_outputs for request in requests)


def test_a_right_drafter_commits_whole_drafts(rig):
    request = rig.request(max_tokens=36, ignore_eos=True, logit_bias={1: -100, 2: -100})
    [reply] = rig.run(rig.core([Oracle(rig, [request])]), [request])
    assert [event.sources for event in reply.events] == [["suffix"] * 5 + ["sampled"]] * 6
    assert reply.finish.speculation.drafted == reply.finish.speculation.accepted == {"suffix": 30}


def test_the_choices_of_one_request_differ(rig):
    request = rig.request(n=3, structured_outputs=Constraint(regex="[a-z]{20}"))
    replies = rig.run(rig.core(), [request])
    assert replies == rig.baseline(request)
    assert len({reply.text for reply in replies}) == 3


def test_preempted_guided_requests_equal_their_baselines(rig):
    constraint = Constraint(regex="([a-z][0-9],){50}")
    requests = [rig.request(seed=seed, max_tokens=200, structured_outputs=constraint) for seed in range(8)]
    core = rig.core([Oracle(rig, requests, 0.8)], pages=24)
    assert rig.run(core, requests) == rig.baseline(*requests)
    assert core.scheduler.preemptions > 0


def test_interleaved_requests_keep_their_own_masks(rig):
    constraints = [Constraint(regex="[a-c]{40}"), Constraint(regex="[0-9]{25}"), None]
    requests = [rig.request(max_tokens=50, structured_outputs=constraint) for constraint in constraints]
    assert rig.run(rig.core([Oracle(rig, requests, 0.6)]), requests, stagger=2) == rig.baseline(*requests)


@settings(max_examples=40)
@given(prompts, params, st.floats(0, 1))
def test_a_reply_continues_from_committed_output(rig, prompt, options, share):
    request = rig.request(prompt, **options | {"n": 1})
    [whole] = rig.baseline(request)
    before = whole.events[: int(share * (len(whole.events) - 1))]

    [choice] = rig.choices(replace(request, committed=[[token for event in before for token in event.tokens]]))
    core, after = rig.core(), []
    core.add(choice)
    while core.busy:
        after += core.step().values()
    assert [token for event in before + after for token in event.tokens] == whole.tokens
    assert "".join(event.text for event in before + after) == whole.text
    assert [logprob for event in before + after for logprob in event.logprobs or []] == whole.logprobs
