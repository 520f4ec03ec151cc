import math

import pytest

from loadtest.divergence import divergence, logprob_error, main
from tests.loadtest.tables import rows_of
from tests.weights.gguf_files import tiny_llama, widened, write_gguf


def test_the_unlisted_tokens_count_as_one():
    exact, other = {1: math.log(0.5), 2: math.log(0.3)}, {1: math.log(0.4), 2: math.log(0.2), 3: math.log(0.1)}
    assert divergence(exact, other) == pytest.approx(0.5 * math.log(1.25) + 0.3 * math.log(1.5) + 0.2 * math.log(0.5))
    assert logprob_error(exact, other) == pytest.approx(0.5 * math.log(1.25) + 0.3 * math.log(1.5))


def test_each_quantized_form_gets_a_row(tmp_path, capsys):
    metadata, tensors = tiny_llama("Q4_0")
    exact, file = (
        write_gguf(tmp_path / name, metadata, each) for name, each in [("a", widened(tensors)), ("b", tensors)]
    )
    main([exact, "--tokens", "40", "--quantization", "int8", "int4", "--files", file])
    errors = {row[1]: float(row[-1]) for row in rows_of(capsys.readouterr().out)}

    assert 0 < errors["Q4_0"] < errors["int4"] > errors["int8"] > 0


def test_a_hybrid_is_measured_too(variants, capsys):
    main([variants("qwen3_5"), "--tokens", "40", "--quantization", "int8", "int4"])
    int8, int4 = (float(row[-1]) for row in rows_of(capsys.readouterr().out))

    assert 0 < int8 < int4
