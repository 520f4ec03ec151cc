"""Reads workloads: files of chat requests, one JSON object a line."""

import json
import re
from pathlib import Path
from typing import Any

Body = dict[str, Any]  # of a chat request

SAMPLE = Path(__file__).with_name("sample.jsonl")

_BETWEEN_RECORDS = re.compile(r"(?:[\s\ufeff\x1a,]|(?:#|//).*)*")


class WorkloadError(ValueError):
    """The file cannot be used as asked. The message names the file and, if one is at fault, the line."""


def read_workload(path: Path) -> list[Body]:
    """A line is a request's body, or a line of an OpenAI batch file, which holds one."""
    requests = []
    for line, record in read_records(path):
        body = record.get("body", record) if isinstance(record, dict) else None
        if not isinstance(body, dict) or not isinstance(body.get("messages"), list) or not body["messages"]:
            raise WorkloadError(f'{path}, line {line}: a chat request is an object with a list of "messages".')
        requests.append({key: value for key, value in body.items() if value is not None})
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
