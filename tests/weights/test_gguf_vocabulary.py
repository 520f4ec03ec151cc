"""Token ids against llama.cpp's, on the vocabularies and texts that come with it."""

import pytest

from asyncspec.models.files import ModelFiles
from asyncspec.models.gguf.model import GgufModel
from asyncspec.models.gguf.vocabulary import Vocabulary
from asyncspec.types.errors import StartupError
from tests.models import byte_level_tokenizer
from tests.weights.gguf_files import LLAMA_CPP, needs_llama_cpp, tiny_llama, write_gguf


def vocabulary(name):
    return Vocabulary(GgufModel(LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"))


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35", "gemma-4", "refact", "gpt-2"])
def test_ids_are_those_of_llama_cpp(name):
    tokenizer, path = vocabulary(name).tokenizer(), LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    mark = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(mark).split(mark)
    expected = [[*map(int, line.split())] for line in path.with_suffix(".gguf.out").read_text().splitlines()]

    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected
    assert [tokenizer.decode(ids, skip_special_tokens=False) for ids in expected] == texts


@pytest.mark.slow
@needs_llama_cpp
def test_the_markers_of_phi3_take_the_whitespace_after_them_and_end_a_turn():
    phi3 = vocabulary("phi-3")

    assert phi3.tokenizer().encode("<|user|>\nHi<|end|>\n", add_special_tokens=False).ids == [32010, 6324, 32007]
    assert set(phi3.stop_ids()) == {32000, 32007}


def tokenizer_of(tmp_path, **changes):
    metadata, tensors = tiny_llama("Q4_0")
    changed = metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return ModelFiles(write_gguf(tmp_path / "model.gguf", changed, tensors)).tokenizer


def test_the_stop_tokens_include_those_that_the_file_does_not_name(tmp_path):
    tokenizer = tokenizer_of(tmp_path)

    assert (tokenizer.eos_ids, tokenizer.special_ids) == ([1, 2], {0, 1, 2})
    assert tokenizer.vocab_size == byte_level_tokenizer().get_vocab_size()  # without the padding


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, [2]), ({"add_bos_token": True}, [0, 2]), ({"pre": "llama-bpe", "add_eos_token": True}, [0, 2, 1])],
)
def test_a_prompt_gets_the_tokens_that_the_file_asks_for(changes, expected, tmp_path):
    assert tokenizer_of(tmp_path, **changes).encode("<|endoftext|>", add_special_tokens=True) == expected


@pytest.mark.parametrize(
    ("changes", "cause"), [({"pre": "new"}, "'new'"), ({"pre": None}, "'default'"), ({"model": "rwkv"}, "'rwkv'")]
)
def test_an_unknown_tokenizer_is_refused_with_advice(changes, cause, tmp_path):
    with pytest.raises(StartupError, match=f"unknown here .*{cause}.*; pass --tokenizer"):
        tokenizer_of(tmp_path, **changes)
