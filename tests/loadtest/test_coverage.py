import json

import pytest

from loadtest.coverage import main
from loadtest.instances import as_offered
from tests.loadtest.tables import rows_of

PAIR = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
SET = {"type": "array", "uniqueItems": True}


def case(name, schema, valid=(), invalid=()):
    tests = [{"valid": True, "data": data} for data in valid] + [{"valid": False, "data": data} for data in invalid]
    return {"id": name, "schema": schema, "tests": tests}


@pytest.fixture
def run(tmp_path, tiny_model):
    def run(*cases):
        (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
        main([str(tmp_path / "cases.jsonl"), "--tokenizer", tiny_model, "--samples", "1"])

    return run


def test_the_report_counts_each_outcome(run, capsys):
    run(
        case("pair", PAIR, valid=[{"a": 1}, {"b": 1, "a": 1, "other": 1}], invalid=[{"a": ""}]),
        case("odd", {"type": "integer", "not": {"multipleOf": 2}}, valid=[1001], invalid=[2]),
        SET | {"items": {"type": "boolean"}, "minItems": 3},
    )
    assert {label: count for label, count, _ in rows_of(capsys.readouterr().out)} == {
        "Schemas served": "2 of 3",
        "Served with a note of narrowing": "1 of 2",
        "Refused: uniqueItems": "1 of 3",
        "Valid instances admitted as written": "1 of 3",
        "Valid instances blocked, undeclared keys and the order of required keys aside": "1 of 3",
        "Invalid instances let through": "0 of 2",
        "Sampled outputs that are invalid": "0 of 2",
        "Sampled outputs that did not finish": "0 of 2",
    }


def test_an_invalid_instance_that_gets_through_fails_the_command(run, capsys):
    with pytest.raises(SystemExit, match="1"):
        run(case("mislabelled", PAIR, invalid=[{"a": 1}]))
    assert 'let through: mislabelled: {"a": 1}' in capsys.readouterr().out


def test_a_bad_line_is_named(run):
    with pytest.raises(SystemExit, match="line 2"):
        run(PAIR, {"schema": 5})


def test_only_keys_that_no_branch_declares_are_put_aside():
    schema = {
        "type": "array",
        "items": {
            "anyOf": [PAIR | {"required": ["a", "b"]}, {"properties": {"c": {}}, "patternProperties": {"^x": {}}}]
        },
    }
    offered = as_offered([{"b": 1, "z": 1, "a": 1}, {"a": 1, "c": 1, "x1": 1}], schema)
    assert list(offered[0]) == ["a", "b"]
    assert offered[1].keys() == {"a", "c", "x1"}
    assert list(as_offered({"b": 1, "a": 1}, PAIR)) == ["b", "a"]
