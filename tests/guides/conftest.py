import json

import pytest

from asyncspec.guides.compiler.cache import GuideCompiler
from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.tokenizer import Tokenizer
from tests.guides.writer import Writer
from tests.models import EOS_IDS, byte_level_tokenizer, sentencepiece_tokenizer


@pytest.fixture(scope="session")
def make_tokenizer(tmp_path_factory):
    def make(backend):
        """With markers that are special tokens, and tokens that run past the end of a marker."""
        backend.add_special_tokens(["<call>", "</call>", "</idea>"])
        backend.add_tokens(['>{"', ">zz", "k>4", "k>z"])
        folder = tmp_path_factory.mktemp("tokenizer")
        backend.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text(json.dumps({"eos_token_id": EOS_IDS}))
        return Tokenizer(Checkpoint(str(folder)))

    return make


@pytest.fixture(scope="session", params=[byte_level_tokenizer, sentencepiece_tokenizer], ids=["bpe", "sentencepiece"])
def writer(request, make_tokenizer):
    tokenizer = make_tokenizer(request.param())
    compiler = GuideCompiler(tokenizer, "auto")
    yield Writer(tokenizer, compiler)
    compiler.close()
