"""The input file, as lines that are each a request or a fault."""

import hashlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec
from msgspec import Raw, Struct

from asyncspec.types.errors import StartupError

ID_PREFIX = "batch_req_v1_"  # a job is resumed by its ids, so a change to what they hash needs a new version
ID_DIGITS = 32


class Line(Struct):
    number: int  # in the file, from 1
    id: str  # of its output line: a hash of the model, the line's text and its place among the requests
    custom_id: bytes | None = None  # as JSON
    url: str = ""
    model: str = ""  # that the body names
    body: bytes = b""
    fault: str = ""  # why it cannot be sent


class _Envelope(Struct):
    custom_id: Any = None
    method: Any = None
    url: Any = None
    body: Raw = Raw(b"null")  # left for its route to parse, within the server's limits


class _Head(Struct):
    model: Any = None
    stream: Any = None


def read_lines(path: str, model: str, max_bytes: int) -> Iterator[Line]:
    """Blank lines are left out. Raises StartupError, perhaps after the last line, if the file is not JSONL."""
    first = last = b""
    place = 0
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            for place, (number, last) in enumerate(_numbered(file, max_bytes), 1):
                first = first or last
                if place == 1 and b"\0" in first:
                    raise StartupError(f"{path} is UTF-16 or binary; save it as UTF-8 text.")
                digest = hashlib.sha256(f"{model!a} {place} ".encode() + last).hexdigest()
                line = Line(number, ID_PREFIX + digest[:ID_DIGITS])
                line.fault = _fill(line, last, max_bytes)
                yield line
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    if first.startswith(b"[") and (place == 1 or last.endswith(b"]")):
        raise StartupError(f"{path} is a JSON array; put each request on a line of its own, as `jq -c '.[]'` does.")


def _numbered(file: TextIO, max_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Of a line that is too long, only enough is kept to show that."""
    for number, text in enumerate(iter(lambda: file.readline(max_bytes + 1), ""), 1):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = file.readline(max_bytes)
        data = text.removesuffix("\n").encode(errors="surrogateescape")
        if len(data) <= max_bytes:
            data = data.removeprefix(BOM_UTF8).strip()  # files that were joined have a mark each
        if data:
            yield number, data


def _fill(line: Line, data: bytes, max_bytes: int) -> str:
    """Sets as many fields as can be read, and returns the fault, if there is one."""
    if len(data) > max_bytes:
        return f"It is longer than {max_bytes} bytes; see --max-body-bytes."
    try:
        given = msgspec.json.decode(data.decode(), type=_Envelope)
        if type(given.custom_id) not in (str, int) or given.custom_id == "":
            return "It needs a custom_id, as text or a whole number."
        line.custom_id = msgspec.json.encode(given.custom_id)
        if str(given.method or "POST").upper() != "POST":
            return "Its method must be POST."
        if not (isinstance(given.url, str) and given.url.startswith("/")):
            return "It needs a url that is a path, such as /v1/chat/completions."
        if not (body := bytes(given.body)).startswith(b"{"):
            return "It needs a body that is a JSON object."
        head = msgspec.json.decode(body, type=_Head)
    except UnicodeError:
        return "It is not UTF-8 text."
    except RecursionError:
        return "It is nested too deeply."
    except msgspec.ValidationError as error:
        return f"It is not a request: {error}."
    except msgspec.DecodeError as error:
        return f"It is not valid JSON: {error}."
    if head.stream:
        return "A batch cannot stream; leave stream out."
    line.url, line.body, line.model = given.url, body, head.model if isinstance(head.model, str) else ""
    return ""
