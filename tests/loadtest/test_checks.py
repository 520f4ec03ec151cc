"""The checks, in miniature. Time and memory depend on the machine, so their verdicts are tested on given figures."""

import pytest

from loadtest.checks import neighbours, scaling
from loadtest.checks.__main__ import main
from tests.loadtest.tables import rows_of
from tests.server import running_server


@pytest.fixture
def check(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(arguments))
        rows = rows_of(capsys.readouterr().out)
        holds = {claim: verdict == "yes" for claim, _, verdict in rows}
        assert ending.value.code == (0 if holds and all(holds.values()) else 1)
        return holds

    return run


@pytest.mark.slow
def test_a_flood_is_refused_and_the_server_recovers(check, long_context_model):
    with running_server(long_context_model, max_num_seqs=1, max_waiting_requests=1) as server:
        holds = check("flood", server.url, "--connections", "200", "--seconds", "1.5")
    assert holds["Requests are served or get 429"]
    assert holds["Every page is free at the end"]
    assert holds["It answers as before"]


@pytest.mark.slow
def test_a_soak_that_never_preempts_proves_nothing_and_fails(check, long_context_model):
    with running_server(long_context_model, kv_cache_tokens=2**16) as server:
        holds = check("soak", server.url, "--minutes", "0.04", "--users", "3", "--pause", "0.1")
    assert holds["Seeded replies equal their quiet baseline"]
    assert holds["No 5xx"]
    assert holds["Every page is free at the end"]
    assert holds["Growth under 600 MB"]
    assert not holds["The cache is small enough to preempt"]


@pytest.mark.parametrize(("limit", "passes"), [(1e9, True), (-1e9, False)])
def test_neighbours_are_judged_beside_a_greedy_client(check, long_context_model, monkeypatch, limit, passes):
    for name in ("_ANSWER_SECONDS", "_PAUSE_SECONDS", "_GROWTH"):
        monkeypatch.setattr(neighbours, name, limit)
    with running_server(long_context_model) as server:
        holds = check("neighbours", server.url, "--only", "choices", "--seconds", "1")
    assert [*holds.values()] == [True, passes, passes, passes, True]


@pytest.mark.parametrize(("time_power", "memory_power"), [(1, 1), (2, 1), (1, 2)])
def test_scaling_passes_linear_growth_and_fails_quadratic(
    check, long_context_model, monkeypatch, time_power, memory_power
):
    measure = scaling._measure

    async def with_given_figures(monitor, request, size, repeats):
        await measure(monitor, request, size, repeats)
        return size**time_power, size**memory_power

    monkeypatch.setattr(scaling, "_measure", with_given_figures)
    with running_server(long_context_model) as server:
        holds = check("scaling", server.url, "--prompt-tokens", "30", "--output-tokens", "5", "--repeats", "1")
        stats = server.engine.stats()
    assert stats.prompt_tokens > 30 + 300
    assert stats.generation_tokens > 5 + 50
    sizes = "Prompt, 30 to 300 tokens", "Schema, 20 to 200 properties", "Output, 5 to 50 tokens"
    verdicts = {"time": time_power == 1, "memory": memory_power == 1}
    assert holds == {f"{size}: {figure}": verdict for size in sizes for figure, verdict in verdicts.items()}
