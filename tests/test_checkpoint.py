"""Fetching a model, with the real client and a mock hub."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file

from asyncspec import LLM, SamplingParams, StartupError
from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.files import ModelFiles
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.runners.torch.ranks import ShardedRunner
from asyncspec.types.config import EngineConfig
from tests.hub import NAME
from tests.models import save_tiny_model
from tests.runners.cpu.helpers import copy_model
from tests.runners.torch.driving import PAGES, VOCAB, dense_logprobs, paged_logprobs, random_texts

RUNNERS = ["native", "torch"]
GATED = {"X-Error-Code": "GatedRepo"}
INDEX = "model.safetensors.index.json"
OWN_TOKENIZER = """
from transformers import PreTrainedTokenizerFast

class Own(PreTrainedTokenizerFast):
    @classmethod
    def from_pretrained(cls, *names, **options):
        tokenizer = super().from_pretrained(*names, **options)
        tokenizer.add_tokens(["<%s>"])
        return tokenizer
"""


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("other"), seed=1, max_shard_size="200KB")


@pytest.fixture(scope="module")
def pickled_model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("pickled"), dirs_exist_ok=True)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return str(folder)


@pytest.fixture(params=["offline", "unreachable"])
def disconnect(request, hub, monkeypatch):
    return (
        hub.stop if request.param == "unreachable" else lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    )


def answer(model, runner, **options):
    with LLM(model, runner=runner, device="cpu", threads=1, kv_cache_tokens=256, max_model_len=64, **options) as llm:
        [output] = llm.generate("The fox", SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    return output.outputs[0].token_ids


def move_after_the_config(hub, monkeypatch, folder):
    send = hub.answer

    def moving(path):
        if NAME in path and path.endswith("/config.json"):
            hub.push(folder)
        return send(path)

    monkeypatch.setattr(hub, "answer", moving)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_start_keeps_to_one_commit_while_the_branch_moves(hub, monkeypatch, tiny_model, other_model, runner):
    hub.push(tiny_model)
    move_after_the_config(hub, monkeypatch, other_model)
    assert answer(NAME, runner) == answer(tiny_model, runner) != answer(NAME, runner)


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_token_and_the_folder_that_are_given_serve_every_download(hub, tiny_model, tmp_path, runner):
    hub.push(tiny_model)
    options = {"download_dir": tmp_path, "hf_token": "secret", "speculative_model": NAME}
    assert answer(NAME, runner, **options) == answer(tiny_model, runner)
    assert hub.tokens == {"Bearer secret"}
    assert [*tmp_path.rglob("model.safetensors")] and not [*Path(os.environ["HF_HUB_CACHE"]).rglob("*.json")]


def test_the_tokenizer_may_come_from_another_revision(hub, tiny_model, tmp_path):
    changed = shutil.copytree(tiny_model, tmp_path / "changed")
    (changed / "tokenizer_config.json").write_text('{"chat_template": "older"}')
    older = hub.push(changed)
    hub.push(tiny_model)
    assert ModelFiles(NAME, tokenizer_revision=older).tokenizer.config["chat_template"] == "older"
    assert ModelFiles(NAME).tokenizer.config.get("chat_template") != "older"


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    "stored", [{"rope_theta": 50.0}, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}]
)
def test_overrides_equal_an_edited_config_in_either_form(tiny_model, tmp_path, runner, stored):
    def with_config(name, fields):
        folder = shutil.copytree(tiny_model, tmp_path / name)
        config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 16}
        del config["rope_parameters"]
        (folder / "config.json").write_text(json.dumps(config | fields))
        return folder

    def scores(model, **options):
        with LLM(
            model, runner=runner, device="cpu", threads=1, kv_cache_tokens=256, max_model_len=64, **options
        ) as llm:
            [output] = llm.generate([*range(5, 45)], SamplingParams(prompt_logprobs=0, max_tokens=1), use_tqdm=False)
        return output.prompt_logprobs

    plain = with_config("plain", stored)
    edited = scores(with_config("edited", {"rope_parameters": YARN | {"rope_theta": 50.0}}))
    assert scores(plain, rope_scaling=YARN) == scores(plain, hf_overrides={"rope_parameters": YARN}) == edited
    other = scores(with_config("other", {"rope_parameters": YARN | {"rope_theta": 900.0}}))
    assert scores(plain, rope_scaling=YARN, rope_theta=900) == other != edited


def test_a_draft_model_keeps_to_a_commit_of_its_own(hub, monkeypatch, tiny_model, other_model):
    commit = hub.push(tiny_model, "owner/target")
    hub.push(tiny_model)
    move_after_the_config(hub, monkeypatch, other_model)
    answer("owner/target", "native", revision=commit, speculative_model=NAME)
    assert [name for name in hub.downloads if "safetensors" in name] == ["model.safetensors"] * 2


@pytest.mark.slow
def test_every_rank_loads_the_commit_and_the_first_shows_the_download(hub, tiny_model, other_model, capsys):
    hub.push(tiny_model)
    checkpoint = Checkpoint(NAME)
    hub.push(other_model)
    capsys.readouterr()
    runner = ShardedRunner(checkpoint, EngineConfig(model=NAME, threads=1, tensor_parallel_size=2), VOCAB, "cpu")
    try:
        runner.allocate(PAGES)
        found = paged_logprobs(runner, random_texts())
    finally:
        runner.close()
    assert "Downloading" in capsys.readouterr().err
    assert found == pytest.approx(dense_logprobs(tiny_model, random_texts()), abs=1e-3)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_warm_cache_starts_without_the_hub(hub, disconnect, other_model, runner, caplog):
    hub.push(other_model)
    Checkpoint(NAME).weight_files()
    disconnect()
    assert answer(NAME, runner) == answer(other_model, runner)
    assert "Retrying" not in caplog.text


def test_a_silent_hub_is_not_waited_for(hub, monkeypatch, tiny_model):
    hub.push(tiny_model)
    files = Checkpoint(NAME).weight_files()
    hub.pause, start = 30, time.monotonic()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    assert Checkpoint(NAME).weight_files() == files
    with pytest.raises(StartupError, match="cannot be reached"):
        Checkpoint("owner/uncached")
    assert time.monotonic() - start < hub.pause


@pytest.mark.parametrize(
    "cached",
    [
        lambda: None,
        lambda: Checkpoint(NAME),
        lambda: hf_hub_download(NAME, "config.json"),
        lambda: [hf_hub_download(NAME, name) for name in ("config.json", "tokenizer.json")],
        lambda: [hf_hub_download(NAME, name) for name in ("config.json", "tokenizer.json", INDEX)],
    ],
    ids=["nothing", "small files", "no tokenizer", "no index", "no shards"],
)
def test_a_partial_cache_blames_the_connection(hub, disconnect, other_model, cached):
    hub.push(other_model)
    cached()
    disconnect()
    for fetch in Checkpoint.weight_files, Checkpoint.fetch_for_transformers:
        with pytest.raises(StartupError, match=r"fully cached.*(unset HF_HUB_OFFLINE|check the name and the network)"):
            fetch(Checkpoint(NAME))


@pytest.mark.parametrize(
    ("name", "revision", "advice"),
    [
        ("owner/modle", None, "check the spelling, or if it is private, run `hf auth login`"),
        (NAME, "mian", "no branch, tag or commit mian"),
        (NAME, "0" * 40, "no branch, tag or commit 000"),
        *((path, None, "not a folder; check the path") for path in ("/no/such", "./model", "~nobody-here/m", "a/b/c")),
    ],
)
def test_a_wrong_name_gets_one_sentence(hub, tiny_model, name, revision, advice):
    hub.push(tiny_model)
    with pytest.raises(StartupError, match=rf"^[^\n]*{advice}[^\n]*\.$"):
        Checkpoint(name, revision)


@pytest.mark.parametrize("refused", ["listing_refusal", "file_refusal"])
@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        ((401, GATED), "is gated; accept its licence"),
        ((403, GATED), "is gated; accept its licence"),
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "with a valid token"),
        ((403, {}), "with a valid token"),
    ],
)
def test_a_refusal_is_explained_until_all_is_cached(hub, tiny_model, refused, refusal, advice):
    hub.push(tiny_model)
    for fetch in lambda: Checkpoint(NAME), lambda: Checkpoint(NAME).weight_files():
        setattr(hub, refused, refusal)
        with pytest.raises(StartupError, match=advice):
            fetch()
        setattr(hub, refused, None)
        fetch()
    setattr(hub, refused, refusal)
    assert Checkpoint(NAME).weight_files()


def test_a_cache_that_cannot_be_written_is_named(hub, tiny_model):
    hub.push(tiny_model)
    Path(constants.HF_HUB_CACHE).touch()
    with pytest.raises(StartupError, match=r"cannot be saved in .*set HF_HUB_CACHE"):
        Checkpoint(NAME)


@pytest.mark.parametrize("runner", RUNNERS)
def test_only_a_download_shows_its_bytes(hub, tiny_model, capsys, runner):
    hub.push(tiny_model)
    answer(NAME, runner)
    kilobytes = Path(tiny_model, "model.safetensors").stat().st_size / 1000
    assert f"/{kilobytes:.0f}k" in capsys.readouterr().err
    answer(NAME, runner)
    assert not [line for line in capsys.readouterr().err.splitlines() if line and "Loading" not in line]


def test_the_index_decides_which_files_are_fetched(hub, other_model, tmp_path):
    shutil.copytree(other_model, tmp_path, dirs_exist_ok=True)
    shards = [path.rename(tmp_path / path.name.replace("model-", "part[a]-")) for path in tmp_path.glob("model-*")]
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text().replace("model-", "part[a]-"))
    for duplicate in "consolidated.safetensors", "pytorch_model.bin":
        (tmp_path / duplicate).write_text(duplicate)
    hub.push(tmp_path)
    names = sorted(shard.name for shard in shards)
    assert [file.name for file in Checkpoint(NAME).weight_files()] == names
    assert answer(NAME, "torch") == answer(other_model, "torch")
    assert sorted(name for name in hub.downloads if not name.endswith(".json")) == names

    shards[0].unlink()
    hub.push(tmp_path)
    for model in NAME, str(tmp_path):
        with pytest.raises(StartupError, match=r"has no part\[a\]-"):
            Checkpoint(model).weight_files()


def test_a_cache_without_a_file_that_nothing_reads_starts_offline(hub, disconnect, tiny_model, tmp_path):
    (copy_model(tiny_model, tmp_path / "model") / "trainer_state.json").write_text("{}")
    hub.push(tmp_path / "model")
    [weights] = Checkpoint(NAME).weight_files()
    (weights.parent / "trainer_state.json").unlink()
    disconnect()
    assert Checkpoint(NAME).weight_files() == [weights]


def test_the_weights_are_those_that_transformers_would_load(tiny_model, other_model, tmp_path):
    shutil.copy(Path(other_model) / INDEX, copy_model(tiny_model, tmp_path))  # stale: its shards are not here
    assert Checkpoint(str(tmp_path)).weight_files() == [tmp_path / "model.safetensors"]

    shutil.copy(tmp_path / "model.safetensors", tmp_path / "tuned.safetensors")
    copy_model(tiny_model, tmp_path, transformers_weights="tuned.safetensors")
    assert Checkpoint(str(tmp_path)).weight_files() == [tmp_path / "tuned.safetensors"]


@pytest.mark.parametrize("changes", [{"text_config": "abc"}, {"vocab_size": "many"}])
def test_a_field_of_the_wrong_type_is_named(tiny_model, tmp_path, changes):
    with pytest.raises(StartupError, match=next(iter(changes))):
        answer(str(copy_model(tiny_model, tmp_path, **changes)), "auto")


def test_pickled_weights_are_left_to_the_torch_runner(hub, tiny_model, pickled_model, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    converting = threading.Event()
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *_, **__: converting.set())
    hub.push(pickled_model)
    assert Checkpoint(NAME).weight_files() == Checkpoint(pickled_model).weight_files() == []
    assert "pytorch_model.bin" not in hub.downloads
    assert answer(NAME, "torch") == answer(pickled_model, "torch") == answer(tiny_model, "torch")
    assert not converting.is_set()
    hub.stop()
    assert Checkpoint(NAME).weight_files() == []
    assert answer(NAME, "torch") == answer(tiny_model, "torch")


def test_a_tokenizers_code_comes_from_the_commit(hub, monkeypatch, tiny_model, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    for suffix in "old", "new":
        folder = shutil.copytree(tiny_model, tmp_path / suffix)
        (folder / "own.py").write_text(OWN_TOKENIZER % suffix)
        settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    hub.push(tmp_path / "old")
    checkpoint = Checkpoint(NAME)
    hub.push(tmp_path / "new")
    assert Tokenizer(checkpoint, trust_remote_code=True).backend.token_to_id("<old>")
    hub.stop()
    assert Tokenizer(Checkpoint(NAME), trust_remote_code=True).backend.token_to_id("<old>")
