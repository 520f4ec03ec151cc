"""Checkpoints whose tokenizer is Python code of their own."""

import json
import shutil

import pytest

from asyncspec import LLM, Constraint, SamplingParams, StartupError
from asyncspec.models.files import ModelFiles
from tests.gateway.process import started
from tests.models import byte_level_tokenizer
from tests.server import PATIENCE

TEXT = "The Quick Fox"
FAST = """
from tokenizers import Tokenizer, normalizers
from transformers import PreTrainedTokenizerFast

class Own(PreTrainedTokenizerFast):
    @classmethod
    def from_pretrained(cls, folder, **options):
        backend = Tokenizer.from_file(f"{folder}/own.vocabulary")
        backend.normalizer = normalizers.Lowercase()
        return cls(tokenizer_object=backend)
"""
SLOW = """
from transformers import PreTrainedTokenizer

class Own(PreTrainedTokenizer):
    vocab_size = 1

    def get_vocab(self):
        return {"<|im_end|>": 0}
"""
BROKEN = "raise RuntimeError('Written for another transformers.')"
FAULTS = [(SLOW, "Own has no fast backend"), (BROKEN, "Written for another transformers")]


@pytest.fixture(autouse=True)
def own_module_cache(tmp_path_factory, monkeypatch):
    """transformers copies a model's code there."""
    cache = str(tmp_path_factory.mktemp("modules"))
    monkeypatch.setenv("HF_MODULES_CACHE", cache)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)


@pytest.fixture
def with_code(tiny_model, tmp_path):
    def save(code, *, tokenizer_json=False):
        shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
        (shutil.copy if tokenizer_json else shutil.move)(tmp_path / "tokenizer.json", tmp_path / "own.vocabulary")
        (tmp_path / "own.py").write_text(code)
        path = tmp_path / "tokenizer_config.json"
        classes = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
        path.write_text(json.dumps(json.loads(path.read_text()) | classes))
        return str(tmp_path)

    return save


def ids(text):
    return byte_level_tokenizer().encode(text).ids


def test_the_code_makes_the_tokenizer_of_a_model_and_of_its_draft_model(with_code):
    model = with_code(FAST)
    params = SamplingParams(structured_outputs=Constraint(choice=["yes", "no"]))
    with LLM(model, speculative_model=model, trust_remote_code=True, threads=1, kv_cache_tokens=1024) as llm:
        [output] = llm.generate(TEXT, params, use_tqdm=False)
    assert output.prompt_token_ids == ids(TEXT.lower())
    assert output.outputs[0].text in ("yes", "no")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--replicas", "1"]], ids=["one engine", "replicas"])
def test_the_flag_reaches_every_process(with_code, flags):
    with started(with_code(FAST), "--trust-remote-code", *flags) as server:
        reply = server.http.post("/v1/completions", json={"prompt": TEXT, "return_token_ids": True}).json()
        server.popen.terminate()
        server.popen.wait(PATIENCE)
    assert reply["choices"][0]["prompt_token_ids"] == ids(TEXT.lower())


def test_code_that_is_not_trusted_does_not_run(with_code, tiny_model, tmp_path):
    model = with_code(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{FAST}")
    for options in {"model": model}, {"model": tiny_model, "speculative_model": model}:
        with pytest.raises(StartupError, match="runs only with --trust-remote-code"):
            LLM(**options)
    assert not (tmp_path / "ran").exists()
    ModelFiles(model, trust_remote_code=True)
    assert (tmp_path / "ran").exists()


def test_only_trusted_code_wins_over_tokenizer_json(with_code):
    model = with_code(FAST, tokenizer_json=True)
    assert ModelFiles(model).tokenizer.encode(TEXT) == ids(TEXT)
    assert ModelFiles(model, trust_remote_code=True).tokenizer.encode(TEXT) == ids(TEXT.lower())


@pytest.mark.parametrize(("code", "cause"), FAULTS, ids=["slow", "broken"])
def test_unusable_code_is_refused_with_the_cause(with_code, code, cause):
    with pytest.raises(StartupError, match=cause):
        LLM(with_code(code), trust_remote_code=True)


@pytest.mark.parametrize(("code", "cause"), FAULTS, ids=["slow", "broken"])
def test_tokenizer_json_stands_in_for_unusable_code(with_code, caplog, code, cause):
    files = ModelFiles(with_code(code, tokenizer_json=True), trust_remote_code=True)
    assert files.tokenizer.encode(TEXT) == ids(TEXT)
    assert cause in caplog.text
