import pytest

from asyncspec import LLM, SamplingParams
from asyncspec.models.files import ModelFiles
from loadtest.random_model import QWEN3_5_0_8B, save_random_hybrid
from tests.runners.cpu.variants import HYBRID


@pytest.mark.slow  # it downloads a tokenizer
def test_a_random_hybrid_chats_with_a_token_for_every_row_of_its_head(tmp_path):
    small = HYBRID | {"vocab_size": 50000, "hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 256}
    save_random_hybrid(str(tmp_path), QWEN3_5_0_8B | small)

    with LLM(tmp_path, kv_cache_tokens=256, threads=1) as llm:
        (output,) = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=4, ignore_eos=True))
        assert len(output.outputs[0].token_ids) == 4
    assert sum(map(bool, ModelFiles(str(tmp_path)).tokenizer.pieces)) == 50000
