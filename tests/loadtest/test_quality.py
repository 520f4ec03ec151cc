import json

import pytest

from loadtest.quality import main, score
from loadtest.workload import ask
from tests.loadtest.scripted import say, scripted_server
from tests.loadtest.tables import rows_of

RECORD = {"size": 2, "on": True, "place": {"city": "Oslo", "tags": []}}


@pytest.mark.parametrize(
    ("text", "fields", "leaves"),
    [
        ('{"place": {"tags": [], "city": "Oslo"}, "on": true, "size": 2.0, "extra": 1}', 3, 4),
        ('{"size": 2, "on": 1, "place": {"city": "Oslo"}}', 1, 2),
        ('{"size": 2, "on": tr', 0, 0),
    ],
)
def test_fields_are_compared_whole_and_leaves_one_by_one(text, fields, leaves):
    counts = score(text, RECORD)
    assert (counts["right_fields"], counts["fields"]) == (fields, 3)
    assert (counts["right_leaves"], counts["leaves"]) == (leaves, 4)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "requests.jsonl").write_text("\n".join(json.dumps(ask(text, temperature=1)) for text in "ab"))
    (tmp_path / "expected.jsonl").write_text(f"{json.dumps(RECORD)}\n" * 2)
    return [str(tmp_path / "requests.jsonl"), str(tmp_path / "expected.jsonl")]


def test_each_server_is_asked_greedily_and_a_failure_counts_as_wrong(files, capsys):
    right = say(json.dumps(RECORD))
    with (
        scripted_server(lambda _: right) as (good, received),
        scripted_server(lambda body: right if body["messages"][0]["content"] == "a" else 400) as (bad, _),
    ):
        main([*files, good, bad])
    assert rows_of(capsys.readouterr().out) == [
        [good, "6 of 6 (100.0%)", "8 of 8 (100.0%)", "2 of 2 (100.0%)", "0", "2 of 2 (100.0%)"],
        [bad, "3 of 6 (50.0%)", "4 of 8 (50.0%)", "1 of 2 (50.0%)", "1", "1 of 2 (50.0%)"],
    ]
    assert [body["temperature"] for body in received] == [0, 0]


def test_files_of_different_lengths_are_refused(files, tmp_path):
    (tmp_path / "expected.jsonl").write_text("{}")
    with pytest.raises(SystemExit, match="has 2 requests"):
        main(files)
