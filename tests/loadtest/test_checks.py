"""The checks, in miniature. Claims about time and memory depend on the machine, so only their presence is tested."""

import pytest

from loadtest.checks.__main__ import main
from tests.server import running_server


@pytest.fixture
def check(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(arguments))
        rows = [[cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines()[2:]]
        holds = {claim: verdict == "yes" for _, claim, _, verdict, _ in rows}
        assert ending.value.code == (0 if holds and all(holds.values()) else 1)
        return holds

    return run


def test_a_flood_is_refused_and_the_server_recovers(check, long_context_model):
    with running_server(long_context_model, max_num_seqs=1, max_waiting_requests=1) as server:
        holds = check("flood", server.url, "--connections", "200", "--seconds", "1.5")
    assert holds["Requests are served or get 429"]
    assert holds["Every page is free at the end"]
    assert holds["It answers as before"]


def test_a_soak_that_never_preempts_proves_nothing_and_fails(check, long_context_model):
    with running_server(long_context_model, kv_cache_tokens=2**16) as server:
        holds = check("soak", server.url, "--minutes", "0.04", "--users", "3", "--pause", "0.1")
    assert holds["Seeded replies equal their quiet baseline"]
    assert holds["No 5xx"]
    assert holds["Every page is free at the end"]
    assert not holds["The cache is small enough to preempt"]


def test_scaling_measures_ten_times_each_size(check, long_context_model):
    with running_server(long_context_model) as server:
        holds = check("scaling", server.url, "--prompt-tokens", "30", "--output-tokens", "5", "--repeats", "1")
        stats = server.engine.stats()
    assert stats.prompt_tokens > 30 + 300
    assert stats.generation_tokens > 5 + 50
    assert {"Schema, 20 to 200 properties: time", "Output, 5 to 50 tokens: memory"} < holds.keys()
