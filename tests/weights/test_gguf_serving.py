"""The ways to name a GGUF file, and what a server takes from one."""

import json
import shutil
from pathlib import Path

import pytest

from asyncspec import LLM, SamplingParams, StartupError
from asyncspec.models.files import open_checkpoint
from tests.hub import NAME
from tests.models import smollm
from tests.server import running_server
from tests.weights.gguf_files import tiny_llama, write_gguf

HELLO = [{"role": "user", "content": "How are you?"}]
PROMPT = "<|im_start|>user\nHow are you?<|im_end|>\n<|im_start|>assistant\n"
MODEL = tiny_llama("Q4_K", "Q6_K", "Q5_0")


def reply(model, **settings):
    with LLM(model=str(model), threads=1, kv_cache_tokens=1024, **settings) as llm:
        (output,) = llm.chat(HELLO, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    return output.prompt, output.outputs[0].token_ids


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    (folder / "chat_template.jinja").write_text("of another model")
    return write_gguf(folder / "model.gguf", *MODEL)


@pytest.fixture(scope="module")
def expected(path):
    prompt, tokens = reply(path, speculation="off")
    assert prompt == PROMPT and len(set(tokens)) > 1
    return prompt, tokens


def test_a_server_gives_valid_json_from_a_file_with_a_gguf_draft_model(path, tmp_path):
    schema = {"type": "object", "properties": {"tame": {"type": "boolean"}}, "required": ["tame"]}
    draft = write_gguf(tmp_path / "draft.gguf", *tiny_llama("Q4_0"))
    with running_server(path, speculative_model=draft, speculation="fixed") as server:
        shape = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}
        answer = server.client.chat.completions.create(model="", messages=HELLO, response_format=shape, temperature=0)

        assert json.loads(answer.choices[0].message.content)["tame"] in (True, False)
        assert server.engine.info.runner.precision == "Q6_K + Q5_0 + Q4_K"


def test_a_draft_model_changes_no_token(path, expected):
    assert reply(path, speculative_model=path, speculation="fixed", quantization="gguf") == expected


def test_a_blob_of_ollama_needs_no_suffix(path, expected, tmp_path):
    assert reply(shutil.copy(path, tmp_path / "sha256-0123")) == expected


@pytest.mark.parametrize("part", ["00001", "00003"])
def test_any_part_names_a_split_file(part, expected, tmp_path):
    write_gguf(tmp_path / "model.gguf", *MODEL, split_max_tensors=8, small_first_shard=True)

    assert reply(tmp_path / f"model-{part}-of-00004.gguf") == expected


def test_another_tokenizer_replaces_one_that_is_unknown(tiny_model, expected, tmp_path):
    changes = {"tokenizer.ggml.pre": "new", "tokenizer.chat_template": "unused"}
    path = write_gguf(tmp_path / "model.gguf", MODEL[0] | changes, MODEL[1])
    folder = shutil.copytree(
        tiny_model, tmp_path / "tokenizer", ignore=shutil.ignore_patterns("config.json", "model.*")
    )

    assert reply(path, tokenizer=folder, speculative_model=path) == expected


def test_a_tokenizer_without_a_template_leaves_the_files_own(path, tiny_model, expected, tmp_path):
    shutil.copy(Path(tiny_model, "tokenizer.json"), tmp_path)

    assert reply(path, tokenizer=tmp_path) == expected


@pytest.mark.slow
def test_a_tokenizer_of_another_model_is_refused(path, tiny_model, tmp_path):
    backwards = {"tokenizer.ggml.tokens": MODEL[0]["tokenizer.ggml.tokens"][::-1]}
    other = write_gguf(tmp_path / "other.gguf", MODEL[0] | backwards, MODEL[1])

    with pytest.raises(StartupError, match=r"is not that of .*other\.gguf: most of their tokens differ"):
        reply(path, tokenizer=tiny_model, speculative_model=other)
    with pytest.raises(StartupError, match=r"has 49152 tokens, and .*model\.gguf 448"):
        reply(path, tokenizer=smollm())
    with pytest.raises(StartupError, match="give the folder"):
        reply(path, tokenizer=Path(tiny_model, "tokenizer.json"))


def test_keys_of_older_converters_are_read(path, expected, tmp_path):
    def with_keys(**keys):
        changes = {f"llama.{name.replace('__', '.')}": value for name, value in keys.items()}
        return reply(write_gguf(tmp_path / "model.gguf", MODEL[0] | changes, MODEL[1]))

    assert with_keys(use_parallel_residual=True, rope__scaling__attn_factor=1.0) == expected
    assert with_keys(rope__scale_linear=8.0) == with_keys(rope__scaling__factor=8.0) != expected


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"llama.rope.twist": 0.5}, "rope.twist"),
        ({"general.architecture": "gptoss", "gptoss.block_count": 2}, "dialect of Ollama's own engine"),
        ({"general.architecture": "qwen35", "qwen35.ssm.v_head_reordered": True}, "dialect of Ollama's own engine"),
        ({"tokenizer.ggml.model": "llama"}, "the same score for every token.*--tokenizer"),
    ],
)
def test_a_file_that_would_give_wrong_answers_is_refused(changes, cause, runner, tmp_path):
    with pytest.raises(StartupError, match=cause):
        reply(write_gguf(tmp_path / "model.gguf", MODEL[0] | changes, MODEL[1]), runner=runner)


def test_the_torch_runner_widens_it_with_a_warning(path, caplog):
    assert reply(path, runner="torch") == reply(path, quantization="none")
    assert "are widened to full size" in caplog.text


def test_a_folder_of_gguf_files_says_how_to_choose(path):
    with pytest.raises(StartupError, match=r"holds GGUF files; choose one, as in .*model\.gguf"):
        reply(Path(path).parent)


@pytest.fixture
def repository(hub, tmp_path):
    write_gguf(tmp_path / "m-Q4_K_M.gguf", *MODEL, split_max_tensors=12)
    for name in ("m.Q4_K.gguf", "m-F16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf"):
        write_gguf(tmp_path / name, *tiny_llama("Q2_K"))
    hub.push(tmp_path)
    return hub


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (f"{NAME}:Q4_K_M", ["m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf"]),
        (f"hf.co/{NAME}:q4_k", ["m.Q4_K.gguf"]),
        (f"{NAME}:F16", ["m-F16.gguf"]),
        (f"{NAME}:b-Q8_0.gguf", ["b-Q8_0.gguf"]),
    ],
)
def test_a_type_after_a_repository_downloads_only_its_files(name, files, repository):
    assert [path.name for path in open_checkpoint(name).weight_files()] == sorted(repository.downloads) == files


def test_a_downloaded_file_serves_without_the_hub(repository, expected):
    assert reply(f"{NAME}:Q4_K_M") == expected
    repository.listing_refusal = repository.file_refusal = 503, {}

    assert reply(f"{NAME}:Q4_K_M") == expected
    with pytest.raises(StartupError, match="cannot be reached"):
        open_checkpoint(f"{NAME}:F16")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (NAME, f"holds GGUF files; choose one, as in {NAME}:Q4_K_M"),
        (f"{NAME}:Q8_0", "several GGUF files of type Q8_0; after the colon, name one of a-Q8_0.gguf, b-Q8_0.gguf"),
        (f"{NAME}:Q6_K", "no GGUF file of type Q6_K; .* m-Q4_K_M.gguf"),
        (f"hf.co/{NAME}", f"add its type, as in hf.co/{NAME}:Q4_K_M"),
        ("owner/other:Q4_0", "check the spelling"),
        ("absent.gguf", "absent.gguf cannot be loaded: No such file"),
    ],
)
def test_a_name_that_gives_no_one_file_says_what_to_do(name, cause, repository):
    with pytest.raises(StartupError, match=cause):
        open_checkpoint(name)
    assert not repository.downloads
