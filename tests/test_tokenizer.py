import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncspec.guides.positions.vocabulary import model_vocabulary
from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.errors import RequestError, StartupError
from tests.models import EOS_IDS, byte_level_tokenizer

texts = st.text(st.characters(codec="utf-8", exclude_characters="▁"), min_size=1)


@pytest.fixture(scope="module")
def byte_level(tiny_model):
    return Tokenizer(Checkpoint(tiny_model))


@pytest.fixture(scope="module")
def sentencepiece(tiny_sentencepiece_model):
    return Tokenizer(Checkpoint(tiny_sentencepiece_model))


@given(texts)
def test_pieces_join_to_the_text(byte_level, sentencepiece, text):
    assert byte_level.decode(byte_level.encode(text)) == text
    assert sentencepiece.decode(sentencepiece.encode(text)) == " " + text


def test_every_piece_decodes_as_the_library_does(smollm_tokenizer):
    tokens = [[token] for token in range(smollm_tokenizer.vocab_size)]
    expected = smollm_tokenizer.backend.decode_batch(tokens, skip_special_tokens=False)
    assert [smollm_tokenizer.decode(token) for token in tokens] == expected


def test_a_turn_ends_without_a_generation_config(tmp_path):
    """Qwen3.5's small models have none, and their config names only <|endoftext|>."""
    byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": 2}}))

    assert Tokenizer(Checkpoint(str(tmp_path))).eos_ids == EOS_IDS


def test_all_eos_ids_are_found(byte_level):
    assert byte_level.eos_ids == EOS_IDS


def test_a_multimodal_model_has_the_ids_of_its_text_config(tmp_path):
    backend = byte_level_tokenizer()
    size = backend.get_vocab_size()
    backend.add_special_tokens(["<image>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"eos_token_id": 1, "text_config": {"vocab_size": size, "eos_token_id": [2, size]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(Checkpoint(str(tmp_path)))
    assert (tokenizer.vocab_size, tokenizer.eos_ids, tokenizer.special_ids) == (size, EOS_IDS, {0, 1, 2})
    assert tokenizer.decode(model_vocabulary(tokenizer).tokenize(b"an <image>")) == "an <image>"
    with pytest.raises(RequestError, match=f"token id {size}"):
        tokenizer.check_ids(tokenizer.encode("<image>"), "prompt")


def test_a_lone_surrogate_is_refused(byte_level):
    with pytest.raises(RequestError, match="surrogate"):
        byte_level.encode("a\ud800")


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"no config\.json"):
        Checkpoint(str(tmp_path))
