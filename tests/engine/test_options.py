from pathlib import Path

import pytest

from asyncspec.engine.options import engine_config
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError

DRAFT = {"speculative_model": "small", "num_speculative_tokens": 5}


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        (DRAFT, DRAFT),
        ({"speculative_config": {"method": "draft_model", "model": "small", "num_speculative_tokens": 5}}, DRAFT),
        ({"speculative_config": '{"model": "small", "num_speculative_tokens": 5, "method": null}'}, DRAFT),
        ({"speculative_config": {"model": "small", "num_speculative_tokens": 5}, "num_speculative_tokens": "5"}, DRAFT),
        ({"speculative_config": {"method": "ngram", "prompt_lookup_max": 4}}, {"ngram_prompt_lookup_max": 4}),
        ({"speculative_config": {"method": "suffix"}}, {}),
        ({"speculative_model": "[ngram]", "ngram_prompt_lookup_min": 2}, {"ngram_prompt_lookup_min": 2}),
        ({"quantization": None, "speculative_config": None, "tensor_parallel_size": 1}, {}),
        (
            {"dtype": "half", "guided_decoding_backend": "guidance"},
            {"dtype": "float16", "guided_decoding_backend": "llguidance"},
        ),
        ({"max_model_len": "8K", "kv_cache_tokens": "20k"}, {"max_model_len": 8192, "kv_cache_tokens": 20000}),
        (
            {"max_model_len": "25.6k", "kv_cache_memory_bytes": "2G"},
            {"max_model_len": 25600, "kv_cache_memory_bytes": 2**31},
        ),
        ({"data_parallel_size": 1, "kv_cache_dtype": "auto", "enable_lora": False, "task": "generate"}, {}),
        ({"hf_token": True, "quantization": "awq"}, {}),
        ({"max_model_len": -1}, {}),
        ({"speculative_model": Path("models/small")}, {"speculative_model": "models/small"}),
    ],
)
def test_vllm_options_become_settings(options, fields):
    assert engine_config({"model": "large", **options}) == EngineConfig(model="large", **fields)


def test_obsolete_switches_change_nothing_and_get_one_line(caplog):
    config = engine_config({"model": "large", "use_v2_block_manager": True, "num_lookahead_slots": 5})
    assert config == EngineConfig(model="large")
    assert caplog.messages == ["Not needed here, and ignored: use_v2_block_manager, num_lookahead_slots."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_lora": True}, "enable_lora is not supported: merge"),
        ({"ssl_keyfile": "key.pem"}, "There is no option ssl_keyfile"),
        ({"data_parallel_size": 2}, "There is no option data_parallel_size"),
        ({"max_num_seq": 4}, "did you mean max_num_seqs"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be at least 1"),
        ({"threads": "many"}, "threads must be a whole number, not 'many'"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"quantization": "nf4"}, "quantization must be one of int8, int4, none, not 'nf4'"),
        ({"speculative_config": "{method: ngram}"}, "speculative_config is not JSON"),
        ({"speculative_config": "[]"}, "must be an object"),
        ({"speculative_config": {"method": "eagle"}}, "not 'eagle'"),
        ({"speculative_config": {"method": "draft_model"}}, "needs a model"),
        ({"speculative_config": {"acceptance_method": "typical"}}, "no option acceptance_method"),
        (
            {"speculative_config": {"model": "a"}, "speculative_model": "b"},
            "speculative_config.model is a, but speculative_model makes it b",
        ),
    ],
)
def test_a_refusal_names_the_option(options, message):
    with pytest.raises(StartupError, match=message):
        engine_config({"model": "large", **options})
