import re

import pytest

from loadtest.steps import main


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_it_prints_a_time_for_each_shape_and_a_prefill_rate(name, variants, capsys):
    main(
        [variants(name), "--threads", "1", "--rows", "1", "20", "--contexts", "30", "--prompt", "600", "--repeats", "2"]
    )

    report = capsys.readouterr().out
    assert len(re.findall(r"context 30 \| [\d.]+ \| [\d.]+ \|", report)) == 2
    assert re.search(r"Prefill of 600 tokens: [1-9]\d* tokens a second", report)
