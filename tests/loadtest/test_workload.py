import json

import pytest

from loadtest.workload import WorkloadError, read_workload

REQUESTS = [
    {"messages": [{"role": "user", "content": text}], "max_tokens": 9} for text in ("é\u2028🦊 # not a comment", "two")
]
LINES = [json.dumps(request, ensure_ascii=False) for request in REQUESTS]
FORMS = {
    "plain": "\n".join(LINES).encode(),
    "windows": ("\r\n".join(LINES) + "\r\n\r\n").encode("utf-8-sig"),
    "utf-16": "\n".join(LINES).encode("utf-16"),
    "comments": "\r".join(["# a title", LINES[0], "// a note", LINES[1]]).encode(),
    "fenced": "\n".join(["```jsonl", *LINES, "```"]).encode(),
    "numbers as text": "\n".join(json.dumps(request | {"max_tokens": "9"}) for request in REQUESTS).encode(),
    "array": json.dumps(REQUESTS, indent=2).encode(),
    "indented": "\n".join(json.dumps(request, indent=2) for request in REQUESTS).encode(),
    "batch": "\n".join(json.dumps({"custom_id": "a", "body": request}) for request in REQUESTS).encode(),
    "nulls": "\n".join(json.dumps(request | {"temperature": None}) for request in REQUESTS).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_of_a_workload_read_the_same(tmp_path, form):
    (path := tmp_path / "workload.jsonl").write_bytes(FORMS[form])
    assert read_workload(path) == REQUESTS


@pytest.mark.parametrize(
    ("last_line", "cause"),
    [
        (b'{"messages": [', "not JSON"),
        (b'{"prompt": "hi"}', "not a chat request.*messages"),
        (b'"caf\xe9"', "not Unicode"),
    ],
)
def test_a_bad_line_is_named(tmp_path, last_line, cause):
    (path := tmp_path / "workload.jsonl").write_bytes(FORMS["plain"] + b"\n\n" + last_line)
    with pytest.raises(WorkloadError, match=f"line 4: {cause}"):
        read_workload(path)
