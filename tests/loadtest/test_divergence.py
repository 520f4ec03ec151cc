import math

import pytest

from loadtest.divergence import divergence, main


def test_the_unlisted_tokens_count_as_one():
    exact, other = {1: math.log(0.5), 2: math.log(0.3)}, {1: math.log(0.4), 2: math.log(0.2), 3: math.log(0.1)}
    assert divergence(exact, other) == pytest.approx(0.5 * math.log(1.25) + 0.3 * math.log(1.5) + 0.2 * math.log(0.5))


def test_a_quantized_model_is_near_its_exact_weights(tiny_model, capsys):
    main([tiny_model, "--tokens", "40"])
    mean, worst = map(float, capsys.readouterr().out.split("|")[-3:-1])
    assert 0 < mean <= worst < 0.01
