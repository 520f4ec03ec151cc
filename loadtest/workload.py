"""Reads workloads: files of chat requests, one JSON object a line."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

Body = dict[str, Any]  # of a chat request

SAMPLE = Path(__file__).with_name("sample.jsonl")

_BETWEEN_RECORDS = re.compile(r"(?:[\s\ufeff\x1a,]|(?:#|//|```).*)*")  # blanks, commas, comments, fences


class WorkloadError(ValueError):
    """The file cannot be used as asked. The message names the file and, if one is at fault, the line."""


class _Request(msgspec.Struct, omit_defaults=True):
    """The fields that a load generator reads itself. The rest are the server's to judge."""

    messages: Annotated[list[Any], msgspec.Meta(min_length=1)]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: int | None = None


def ask(text: str, **fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": text}], **fields}


def read_workload(path: Path) -> list[Body]:
    """A line is a request's body, or a line of an OpenAI batch file, which holds one."""
    requests = []
    for line, record in read_records(path):
        body = record.get("body", record) if isinstance(record, dict) else record
        try:
            checked = msgspec.to_builtins(msgspec.convert(body, _Request, strict=False))
        except msgspec.ValidationError as error:
            raise WorkloadError(f"{path}, line {line}: not a chat request ({error}).") from None
        requests.append({key: value for key, value in body.items() if value is not None} | checked)
    if not requests:
        raise WorkloadError(f"{path} holds no requests.")
    return requests


def read_records(path: Path) -> list[tuple[int, Any]]:
    """Each JSON value with the line it starts on. Values may span lines, and the file may be one array of them."""
    text = _read_text(path)
    decoder = json.JSONDecoder()
    records = []
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise WorkloadError(f"{path}, line {line}: not JSON ({error}).") from None
        records.append((line, record))
    if len(records) == 1 and isinstance(records[0][1], list):
        return [(line, record) for record in records[0][1]]
    return records


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise WorkloadError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise WorkloadError(f"{path}, line {line}: not Unicode text. Save the file as UTF-8.") from None
