import pytest

from asyncspec.guides.schema import Validator, prepare
from asyncspec.types.errors import GuideError, RequestError

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
BACKTRACKING = "^(?:(a+)+b|a*)$"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, 0.07, 0.071),
        ({"multipleOf": 0.5}, 1e308, float("inf")),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"pattern": r"^\W$"}, "é", "-\n"),
        ({"pattern": r"^(a)\1$"}, "aa", "ab"),
        ({"pattern": BACKTRACKING}, "a" * 200, "a" * 200 + "!"),
        ({"patternProperties": {BACKTRACKING: True}, "additionalProperties": False}, {"a" * 99: 1}, {"c": 1}),
        (
            {"allOf": [{"patternProperties": {BACKTRACKING: {}}}], "unevaluatedProperties": False},
            {"a" * 99: 1},
            {"c": 1},
        ),
        (DRAFT_7 | {"items": {"$ref": "#"}, "multipleOf": 0.01}, [[0.07]], [[0.071]]),
        (DRAFT_4 | {"maximum": 1, "exclusiveMaximum": True, "const": "unknown to this draft"}, 0, 1),
        ({"properties": {"a": {"type": "object", "required": True}}}, {"a": {}}, {"a": 1}),
    ],
)
def test_a_correct_value_passes_and_a_wrong_one_fails(schema, good, bad):
    validator = Validator(schema)
    validator.check(good)
    with pytest.raises(GuideError, match="breaks its schema"):
        validator.check(bad)


def test_the_error_says_where():
    with pytest.raises(GuideError, match=r"at \$\.a\[1\]: 'x' is not of type 'integer'"):
        Validator({"properties": {"a": {"items": {"type": "integer"}}}}).check({"a": [1, "x"]})


def test_a_reference_is_never_read_from_disk(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    schema = {"$ref": (tmp_path / "other.json").as_uri()}
    with pytest.raises(GuideError, match="cannot be checked"):
        Validator(schema).check(1)
    with pytest.raises(RequestError, match="nothing is fetched"):
        prepare(schema)


def test_a_check_that_would_never_end_is_stopped(monkeypatch):
    monkeypatch.setattr("asyncspec.guides.schema.validator.BASE_STEPS", 1000)
    doubling = {f"d{level}": {"allOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(60)}
    with pytest.raises(GuideError, match="too long"):
        Validator({"$ref": "#/$defs/d0", "$defs": doubling | {"d60": {}}}).check(1)
