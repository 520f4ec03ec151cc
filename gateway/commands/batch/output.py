"""The output file, which is a job's only state: a line is done if its id is there."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import msgspec
from msgspec import Raw, Struct

from asyncspec.types.errors import StartupError
from gateway.commands.batch.backlog import Backlog
from gateway.commands.batch.lines import ID_DIGITS, ID_PREFIX, Line

_OPENING = b'{"id":"'
_START = _OPENING + ID_PREFIX.encode()  # of every line


class Response(Struct):
    status_code: int
    request_id: str
    body: Raw


class Failure(Struct):
    code: str
    message: str


class _Record(Struct):
    id: str
    custom_id: Raw
    response: Response | None
    error: Failure | None


def output_line(line: Line, response: Response | None, error: Failure | None) -> bytes:
    """A reply may hold a tool's input as the model laid it out. In JSON, a raw line break is only ever white space."""
    record = _Record(line.id, Raw(line.custom_id or b"null"), response, error)
    return msgspec.json.encode(record).translate(None, b"\r\n") + b"\n"


class Output:
    """Only ever appended to, after the cutting of a line that a killed job left unfinished. Raises StartupError."""

    def __init__(self, path: str) -> None:
        self._path = path
        with self._explained():
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self.resumable = stat.S_ISREG(os.fstat(self._descriptor).st_mode)  # a pipe is not

    def close(self) -> None:
        os.close(self._descriptor)

    def resume(self, backlog: Backlog) -> int:
        """Locks the file, and removes from the backlog the lines that it has. Returns how many of them are errors."""
        if not self.resumable:
            return 0
        with self._explained():
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"Another job is writing to {self._path}.") from None
            with open(self._path, "rb") as file:
                errors, end = self._read(file, backlog)
                if end < file.tell():
                    os.ftruncate(self._descriptor, end)
        return errors

    def write(self, data: bytes) -> None:
        with self._explained():
            while data:
                data = data[os.write(self._descriptor, data) :]

    def sync(self) -> None:
        if self.resumable:
            with self._explained():
                os.fsync(self._descriptor)

    def _read(self, file: BinaryIO, backlog: Backlog) -> tuple[int, int]:
        """The number of errors, and where the whole lines end."""
        errors = end = 0
        size = len(_START) + ID_DIGITS
        for number, head in enumerate(iter(lambda: file.readline(size), b""), 1):
            if not _START.startswith(head[: len(_START)]):
                raise self._foreign(number, "is not a reply from this version of run-batch")
            line_id = head[len(_OPENING) :].decode(errors="replace")
            if (len(head) == size or head.endswith(b"\n")) and line_id not in backlog:
                raise self._foreign(number, "is for another input or model, or is there twice")
            if not (data := head + file.readline()).endswith(b"\n"):
                break
            try:
                errors += msgspec.json.decode(data, type=_Record).error is not None
            except (msgspec.DecodeError, UnicodeError):
                raise StartupError(f"Line {number} of {self._path} is damaged; delete it, and run again.") from None
            backlog.remove(line_id)
            end += len(data)
        return errors, end

    def _foreign(self, number: int, reason: str) -> StartupError:
        return StartupError(f"Line {number} of {self._path} {reason}; choose another output file, or delete this one.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(f"{self._path} cannot be written: {error.strerror}.") from None
