"""Whatever a run does with its state, each row gets the bits that it gets in plain decoding."""

import functools
import random

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from asyncspec.types.errors import StartupError
from asyncspec.types.plan import PAGE_SIZE, StateUse
from tests.models import save_tiny_model
from tests.runners.cpu.helpers import (
    PAGES,
    copy_model,
    log_softmax,
    logprobs_of,
    native_runner,
    random_tokens,
    reference_model,
    scoring_run,
    step,
)
from tests.runners.cpu.variants import HYBRID, RECURRENT

GUESSES = 4
LOG_ROWS = 1 + GUESSES
TOKENS = random_tokens(170)
JUNK = random_tokens(170, seed=1)


@pytest.fixture(scope="module", params=["qwen3_5 with odd sizes", "qwen3_next", "no attention"])
def model(request, variants, tmp_path_factory):
    if request.param != "no attention":
        return variants(request.param)
    sizes = HYBRID | {"num_hidden_layers": 2, "layer_types": [RECURRENT] * 2, "linear_conv_kernel_dim": 1}
    return save_tiny_model(tmp_path_factory.mktemp("qwen3_5"), "qwen3_5_text", **sizes)


@pytest.fixture
def runner(model):
    return native_runner(model, num_speculative_tokens=GUESSES, threads=2)


def run_of(start, end, *, right=None, live=0, since=None, until=None, **use):
    """From `right` on, the tokens are wrong guesses."""
    tokens = TOKENS if right is None else TOKENS[:right] + JUNK[right:]
    state = StateUse(live, start if since is None else since, end if until is None else until, **use)
    return replace(scoring_run(tokens, start, end, top=3), state=state)


def tops(runner, run):
    return [logprob.top for logprob in step(runner, [run])[0].logprobs]


@functools.cache
def baseline(model):
    runner = native_runner(model)
    return [tops(runner, run_of(i, i + 1))[0] for i in range(len(TOKENS))]


def test_a_wrong_token_long_ago_changes_these_models_answers(runner, model):
    """So the tests below would see a state that kept one. The pages are right here, and only the state is not."""
    tops(runner, run_of(0, 21, right=20))
    tops(runner, run_of(21, 60))
    tops(runner, run_of(0, 60, live=1))

    assert tops(runner, run_of(60, 61)) != baseline(model)[60:61]
    assert tops(runner, run_of(60, 61, live=1)) == baseline(model)[60:61]


@pytest.mark.parametrize("accepted", range(GUESSES + 1))
@pytest.mark.parametrize("settled", [0, 1], ids=["the last token is logged", "the last token is taken in"])
def test_rejected_guesses_leave_no_trace(accepted, settled, runner, model):
    since = 0
    for start in range(0, 40, 1 + accepted):
        right = start + 1 + accepted
        run = run_of(start, start + LOG_ROWS, right=right, since=since, until=start + settled)
        assert tops(runner, run)[: 1 + accepted] == baseline(model)[start:right]
        since = run.state.until


@pytest.mark.parametrize("kept", range(LOG_ROWS + 1))
def test_passes_on_top_of_logged_rows_can_be_rewound_to_any_of_them(kept, runner, model):
    base = 13
    tops(runner, run_of(0, base))
    for start in range(base, base + LOG_ROWS):
        found = tops(runner, run_of(start, start + 1, right=base + kept, since=base, until=base))
        assert (found == baseline(model)[start : start + 1]) == (start < base + kept)

    assert tops(runner, run_of(base + kept, 30, since=base)) == baseline(model)[base + kept : 30]


def test_a_saved_state_resumes_in_any_live_state_and_stays_as_it_was(runner, model):
    saves = ((16, 5), (32, 0), (144, 2))
    assert tops(runner, run_of(0, 146, until=144, saves=saves)) == baseline(model)[:146]

    for start, source in saves * 2:
        for until in (start, start + 2):
            found = tops(runner, run_of(start, start + 3, live=1, until=until, source=source))
            found += tops(runner, run_of(start + 3, start + 9, live=1, since=until))
            assert found == baseline(model)[start : start + 9]


def test_any_use_of_a_state_gives_the_same_bits(runner, model):
    rng, saved, since, start = random.Random(0), set(), 0, 0
    for _ in range(400):
        source = None
        if start == len(TOKENS) or rng.random() < 0.05:
            since = start = rng.choice([0, *sorted(saved)])
            source = start // PAGE_SIZE if start else None
        end = min(len(TOKENS), start + rng.randint(1, rng.choice([2, 6, 90])))
        until = rng.randint(max(since, end - LOG_ROWS), end)
        right = rng.randint(max(start, until), end)
        saves = [(at, at // PAGE_SIZE) for at in range(since + 1, until + 1) if at % PAGE_SIZE == 0]
        saves = tuple(save for save in saves if rng.random() < 0.5)
        run = run_of(start, end, right=right, since=since, until=until, source=source, saves=saves)

        assert tops(runner, run)[: right - start] == baseline(model)[start:right]
        step(runner, [run_of(0, len(TOKENS), live=1)] if right < end else [run_of(0, 1, live=1)])  # mends the pages
        saved |= {at for at, _ in saves}
        since, start = until, rng.randint(until, right)


def test_rows_without_logits_still_enter_the_state(runner, model):
    step(runner, [replace(run_of(0, 20, until=18), rows=[])])
    last = run_of(20, 40, since=18)

    assert tops(runner, replace(last, rows=last.rows[-2:])) == baseline(model)[38:40]
    assert tops(runner, run_of(40, 42)) == baseline(model)[40:42]


@pytest.mark.parametrize(
    ("uses", "cause"),
    [
        ([None], "needs a state"),
        ([StateUse(PAGES, 32, 40)], "does not exist"),
        ([StateUse(-1, 32, 40)], "does not exist"),
        ([StateUse(0, 32, 40, source=PAGES)], "does not exist"),
        ([StateUse(0, 30, 40, saves=((32, -1),))], "does not exist"),
        ([StateUse(0, 33, 40)], "must stand"),
        ([StateUse(0, -1, 40)], "must stand"),
        ([StateUse(0, 32, 41)], "must stand"),
        ([StateUse(0, 32, 31)], "must stand"),
        ([StateUse(0, 32 - LOG_ROWS - 1, 40)], "more rows than"),
        ([StateUse(0, 32, 40 - LOG_ROWS - 1)], "more rows than"),
        ([StateUse(0, 31, 40, source=0)], "at its run's start"),
        ([StateUse(0, 32, 40, saves=((32, 0),))], "rising page boundaries"),
        ([StateUse(0, 32, 40, saves=((33, 0),))], "rising page boundaries"),
        ([StateUse(0, 32, 40, saves=((48, 0),))], "rising page boundaries"),
        ([StateUse(0, 30, 40, saves=((32, 0), (32, 1)))], "rising page boundaries"),
        ([StateUse(0, 2**40, 40)], "since"),
        ([StateUse(0, 32, 40)] * 2, "one live state"),
        ([StateUse(live, 30, 40, saves=((32, 0),)) for live in range(2)], "write one saved state"),
        ([StateUse(0, 32, 40, source=0), StateUse(1, 30, 40, saves=((32, 0),))], "that another writes"),
    ],
)
def test_a_bad_use_raises_and_harms_no_state(uses, cause, variants):
    model = variants("qwen3_next")
    runner = native_runner(model, num_speculative_tokens=GUESSES)
    tops(runner, run_of(0, 32))

    with pytest.raises(ValueError, match=cause):
        runner.forward([replace(run_of(32, 40, right=32), state=use) for use in uses])
        runner.pick([[None] * 8] * len(uses))
    assert tops(runner, run_of(32, 40)) == baseline(model)[32:40]


def test_a_model_without_recurrent_layers_takes_no_state(tiny_model):
    runner = native_runner(tiny_model)

    assert (runner.info.state_bytes, runner.info.log_bytes) == (0, 0)
    with pytest.raises(ValueError, match="only if"):
        step(runner, [run_of(0, 2)])


def test_pages_count_attention_layers_and_states_the_others(tmp_path):
    def info(*kinds, **settings):
        sizes = HYBRID | {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}
        return native_runner(save_tiny_model(tmp_path, "qwen3_5_text", **sizes), **settings).info

    alone, mixed = info(RECURRENT, speculation="off"), info(RECURRENT, "full_attention", RECURRENT)

    assert alone.page_bytes == 0 < mixed.page_bytes == info("full_attention").page_bytes
    assert mixed.state_bytes == 2 * alone.state_bytes > 0
    assert mixed.log_bytes > 2 * alone.log_bytes > 0


def test_more_states_than_memory_can_address_are_refused(variants):
    with pytest.raises(StartupError, match="no room for a cache"):
        native_runner(variants("qwen3_5"), num_speculative_tokens=500).allocate(1, 0, 2**31 - 1, 2**31 - 1)


@pytest.mark.parametrize(("rate", "bias"), [(-30, 0), (8, 0), (0, 200), (0, -200)])
def test_heads_that_forget_everything_or_nothing_agree_with_transformers(rate, bias, variants, tmp_path):
    path = copy_model(variants("qwen3_5"), tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.0.linear_attn.A_log"][:2] = rate
    tensors["model.layers.0.linear_attn.dt_bias"][:2] = bias
    save_file(tensors, path)
    expected = log_softmax(reference_model(tmp_path)(TOKENS[:30]))

    np.testing.assert_allclose(logprobs_of(tmp_path, TOKENS[:30]), expected, atol=2e-4)
