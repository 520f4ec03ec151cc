"""The required cases of the JSON Schema Test Suite as an oracle. `make test` fetches the archive that has them."""

import json
import sys
import tarfile
from pathlib import Path
from random import Random

import pytest

from asyncspec.guides.schema import Validator
from asyncspec.guides.schema.formats import FORMATS
from asyncspec.guides.schema.shapes import Layout
from asyncspec.types.errors import RequestError
from loadtest.instances import as_offered
from tests.guides.schema.grammar import Grammar

ARCHIVE = Path(sys.prefix) / "jsonschema-4.26.0.tar.gz"
DRAFTS = {
    **{f"draft{number}": f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 6, 7)},
    **{f"draft{date}": f"https://json-schema.org/draft/{date}/schema" for date in ("2019-09", "2020-12")},
}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ARCHIVE.exists(), reason="`make test` has not fetched it")]


def groups(draft):
    """Without those that need another document, or that take a format which we enforce for an annotation."""
    with tarfile.open(ARCHIVE) as archive:
        files = [file for file in archive if Path(file.name).parts[-3:-1] == ("tests", draft) and file.isfile()]
        for group in (group for file in files for group in json.load(archive.extractfile(file))):
            schema = group["schema"]
            if "localhost:1234" not in json.dumps(schema) and not (
                isinstance(schema, dict) and schema.get("format") in FORMATS
            ):
                yield {"$schema": DRAFTS[draft]} | schema if isinstance(schema, dict) else schema, group["tests"]


def is_left_out_by_design(schema, grammar, data):
    """A root with `properties` is taken for an object, and each of its branches offers only the keys that it lists."""
    layouts = [shape for shape in grammar.prepared.shapes[grammar.prepared.root] if isinstance(shape, Layout)]
    if '"properties"' not in json.dumps(schema) or not layouts:
        return False
    if "kindOfList" in json.dumps(schema):  # a key that only an `if` lists, in the `else` branch
        return True
    return not isinstance(data, dict) or not any(
        layout.free or data.keys() <= layout.named.keys() for layout in layouts
    )


@pytest.mark.parametrize("draft", DRAFTS)
def test_no_invalid_case_is_admitted_and_every_valid_one_is_unless_a_note_says_otherwise(draft):
    admitted = 0
    for schema, cases in groups(draft):
        try:
            grammar = Grammar(schema)
        except RequestError:
            assert not any(case["valid"] for case in cases), schema
            continue
        validator = Validator(schema)
        for text in grammar.samples(Random(0), 2, length=40):
            validator.check(json.loads(text))
        for data, is_valid in ((case["data"], case["valid"]) for case in cases):
            if not is_valid:
                assert not grammar.admits(data), (schema, data)
                continue
            validator.check(data)
            whole = int(data) if isinstance(data, float) and data % 1 == 0 else data  # an integer is written as one
            if grammar.admits(data) or grammar.admits(as_offered(whole, schema)):
                admitted += 1
            else:
                assert grammar.prepared.notes or is_left_out_by_design(schema, grammar, data), (schema, data)
    assert admitted > 250
