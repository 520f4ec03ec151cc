import pytest
from tokenizers import Tokenizer

from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import StartupError
from tests.cores import open_rig
from tests.models import save_tiny_model


@pytest.fixture(scope="module")
def rig(tiny_model, tmp_path_factory):
    """The draft model is the target's twin, so every guess is right, but for its shorter context."""
    twin = save_tiny_model(tmp_path_factory.mktemp("twin"), max_position_embeddings=64)
    with open_rig(tiny_model, speculative_model=twin) as rig:
        yield rig


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"temperature": 1.5, "frequency_penalty": 1, "top_p": 0.9, "min_tokens": 20},
        {"structured_outputs": Constraint(json_object=True), "min_tokens": 20},
        {"structured_outputs": Constraint(regex="([a-z]{2} the dog ){9}", backend="outlines")},
    ],
)
@pytest.mark.parametrize("rows", [8, 512])
def test_it_shares_the_noise_the_penalties_and_the_guide(rig, params, rows):
    requests = [rig.request(seed=seed, **params) for seed in range(3)]
    replies = rig.run(rig.core([], rows=rows), requests)
    assert replies == rig.baseline(*requests)
    counts = [reply.finish.speculation for reply in replies]
    assert sum(count.accepted.get("draft_model", 0) for count in counts) > 10
    assert all(count.drafted == count.accepted for count in counts)


def test_only_requests_beyond_its_context_stop_using_it(rig):
    requests = [rig.request([70] * length, ignore_eos=True) for length in (10, 50, 100)]
    replies = rig.run(rig.core([]), requests)
    assert replies == rig.baseline(*requests)
    short, crossing, long = (reply.finish.speculation.drafted.get("draft_model", 0) for reply in replies)
    assert short > crossing > long == 0


def test_its_failure_costs_only_the_drafts(rig, monkeypatch):
    monkeypatch.setattr(rig.model_drafters[0].model.runner, "forward", lambda plan: 1 / 0)
    request = rig.request()
    assert rig.run(rig.core([]), [request]) == rig.baseline(request)


def test_padding_ids_are_never_emitted(tiny_model, tmp_path):
    with open_rig(tiny_model, speculative_model=save_tiny_model(tmp_path, vocab_size=1024)) as rig:
        request = rig.request(temperature=50, max_tokens=200, ignore_eos=True)
        [reply] = rig.run(rig.core([]), [request])
        assert reply.finish.speculation.accepted["draft_model"] > 100  # at this temperature the noise decides
        assert max(reply.tokens) < rig.tokenizer.vocab_size


def test_another_tokenizer_is_refused_with_a_token_that_differs(tiny_model, tiny_sentencepiece_model):
    assert Tokenizer.from_file(f"{tiny_model}/tokenizer.json").id_to_token(3) == "!"
    with (
        pytest.raises(StartupError, match=r"different tokenizer: token 3 is '\\x00' there and '!' in the target"),
        open_rig(tiny_model, speculative_model=tiny_sentencepiece_model),
    ):
        pass
