import itertools
import json

import pytest

from loadtest.benchmark.__main__ import main
from loadtest.benchmark.figures import compare
from loadtest.benchmark.plan import Case, Load, Round, Settings, plan
from loadtest.reply import Reply
from loadtest.workload import SAMPLE, read_workload
from tests.loadtest.scripted import chunk, say, scripted_server


def write_workload(path, count, **fields):
    bodies = [{"messages": [{"role": "user", "content": f"{path.stem} {n}"}], **fields} for n in range(count)]
    path.write_text("\n".join(map(json.dumps, bodies)))
    return str(path)


def prompt(body):
    return body["messages"][0]["content"]


def two_sides(url):
    return ["--server", "off", url, '{"speculation": "off"}', "--server", "auto", url + "/v1"]


def test_servers_take_turns_on_the_same_fresh_requests(tmp_path):
    workload = write_workload(tmp_path / "w.jsonl", 4, max_tokens=99)
    with scripted_server(lambda _: say("ok")) as (url, received):
        main([*two_sides(url), "--workloads", workload, "--rounds", "2", "--temperature", "1", "--max-tokens", "5"])

    measured = [body for body in received if prompt(body).startswith("w ")]
    turns = [list(group) for _, group in itertools.groupby(measured, lambda body: body["cache_salt"])]
    assert [turn[0].get("speculation") for turn in turns] == ["off", None, None, "off"]
    assert [[*map(prompt, turn)] for turn in turns] == [["w 0", "w 1"]] * 2 + [["w 2", "w 3"]] * 2
    assert len({turn[0]["cache_salt"] for turn in turns}) == 4
    assert len({(prompt(body), body["seed"]) for body in measured}) == 4
    assert {(body["model"], body["temperature"], body["max_tokens"]) for body in measured} == {("scripted", 1, 5)}


def test_results_come_as_a_table_json_and_a_plot(tmp_path, capsys):
    workload = write_workload(tmp_path / "w.jsonl", 4, guided_regex="[a-z]+")
    report, plot = tmp_path / "report.json", tmp_path / "plot.svg"
    loads = ["--clients", "1", "2", "--rates", "50%", "--rounds", "1", "--requests", "4"]
    with scripted_server(lambda body: say("ok" if "speculation" in body or prompt(body) < "w 3" else "42")) as (url, _):
        main([*two_sides(url), "--workloads", workload, *loads, "--json", str(report), "--plot", str(plot)])

    *closed, poisson = json.loads(report.read_text())["comparisons"]
    assert poisson["rate"] == max(c["results"]["off"]["figures"]["requests"]["median"] for c in closed) / 2
    assert [(r["valid"], r["same"]) for r in poisson["results"].values()] == [(4, 4), (3, 3)]
    printed = capsys.readouterr().out
    assert "3/4" in printed
    assert "4 requests repeat" in printed
    assert "Speed-up in throughput" in plot.read_text()


@pytest.mark.parametrize("failure", [429, [chunk("cut off")], [{"error": {"message": "boom"}}]])
def test_one_failed_request_fails_the_run(tmp_path, failure):
    workload = write_workload(tmp_path / "w.jsonl", 6)
    with (
        scripted_server(lambda body: failure if prompt(body) == "w 3" else say("ok")) as (url, _),
        pytest.raises(SystemExit, match="A request to only failed"),
    ):
        main(["--server", "only", url, "--workloads", workload, "--clients", "2"])


def test_no_request_is_repeated_within_a_round(tmp_path):
    first, second = write_workload(tmp_path / "a.jsonl", 3), write_workload(tmp_path / "b.jsonl", 2)
    with pytest.raises(SystemExit, match=r"4 clients need 4 different requests, and a\+a has 3"):
        main(["--workloads", f"{first}+{first}", "--clients", "4"])

    (case,) = plan(f"{first}+{second}", [Load("clients", 4)], Settings())
    assert [len({*map(prompt, round_.requests)}) for round_ in case.rounds] == [4, 4, 4]
    assert case.repeats == 12 - 5


def test_arrivals_follow_the_seed():
    size = len(read_workload(SAMPLE))
    one, again, other = (plan(str(SAMPLE), [Load("rate", 2, size)], Settings(seed=seed))[0] for seed in (1, 1, 2))
    assert one == again
    assert one.rounds[0].arrivals != other.rounds[0].arrivals
    assert size / 2 < one.rounds[0].arrivals[-1] < size


def test_figures_and_ratios_follow_their_definitions():
    def round_(latency):
        return [Reply(prompt_tokens=120, cached_tokens=20, tokens=24, first_tokens=4, ttft=1, latency=latency, sent=7)]

    case = Case("w", Load("clients", 1), [Round([{}], [0])] * 3, repeats=0)
    replies = {"slow": [round_(5)] * 3, "fast": [round_(2), round_(3), round_(5)]}
    fast = compare(case, None, replies, "slow").results["fast"]

    medians = {name: fast.figures[name].median for name in ("decode", "prefill", "throughput", "ttft", "tpot")}
    assert medians == {"decode": 10, "prefill": 100, "throughput": 8, "ttft": 1000, "tpot": 100}
    for name in "decode", "tpot":
        assert (fast.speedups[name].low, fast.speedups[name].median, fast.speedups[name].high) == (1, 2, 4)


def test_engines_in_this_process_write_the_same_replies_on_their_own_clocks(long_context_model, tmp_path):
    report = tmp_path / "report.json"
    engines = [("off", '{"speculation": "off", "threads": 1}'), ("fixed", '{"speculation": "fixed", "threads": 1}')]
    words = [word for name, settings in engines for word in ("--engine", name, str(long_context_model), settings)]
    loads = ["--clients", "3", "--rates", "0.01", "--requests", "24", "3", "--rounds", "1", "--max-tokens", "12"]
    main([*words, *loads, "--temperature", "1", "--json", str(report)])

    closed, poisson = (comparison["results"] for comparison in json.loads(report.read_text())["comparisons"])
    assert closed["fixed"]["same"] == closed["fixed"]["requests"] == 24
    assert closed["fixed"]["valid"] + closed["fixed"]["cut"] == closed["fixed"]["guided"] == 16
    assert closed["fixed"]["tokens"] == closed["off"]["tokens"] > 24
    assert poisson["off"]["figures"]["requests"]["median"] < 0.1  # the waits count, though nobody sat through them


@pytest.mark.parametrize(
    ("settings", "cause"), [('{"thread": 1}', "no setting thread"), ('{"threads": 0}', "at least 1")]
)
def test_an_engine_with_bad_settings_is_named(tiny_model, settings, cause):
    with pytest.raises(SystemExit, match=f"mine did not start.*{cause}"):
        main(["--engine", "mine", str(tiny_model), settings])
