"""The table that `asyncspec learn` keeps for a model.

Version 1 is a line that says so, the SHA-256 of the tokenizer's pieces, and one zlib stream: the number of tokens that
were learnt from, as 8 little-endian bytes, and then the bytes of a LikeliestTable with 2**20 places.
"""

import fcntl
import hashlib
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from asyncspec.drafters.sources.likeliest import LikeliestTable
from asyncspec.models.files import ModelFiles
from asyncspec.models.kept import FOLDER_VARIABLE, kept_path, write_atomically
from asyncspec.types.errors import StartupError

logger = logging.getLogger(__name__)

_FORMAT, _VERSION = b"asyncspec learnt table, version ", b"1\n"
_PLACES = 1 << 20
_KIND = "learnt"
_ELSEWHERE = f"set {FOLDER_VARIABLE} to another folder"


class StoredTable:
    def __init__(self, files: ModelFiles) -> None:
        """Reads the model's file, if there is one. One that cannot be used is a warning."""
        self.path = kept_path(files.checkpoint, _KIND)
        self.tokens = 0
        self.table: LikeliestTable | None = None
        self.precious = False  # whether there is a file that may be sound, but is not in use
        self._pieces = files.tokenizer.pieces
        try:
            self._read(self.path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self.precious = True
            logger.warning("The learnt table %s is not used, since it cannot be read: %s.", self.path, error.strerror)
        except ValueError as error:
            logger.warning("The learnt table %s is not used, since it is %s.", self.path, error)

    def save(self) -> None:
        """Raises StartupError."""
        assert self.table
        body = zlib.compress(self.tokens.to_bytes(8, "little") + self.table.data, 1)
        with _explained(self.path):
            write_atomically(self.path, [_FORMAT, _VERSION, self._digest(), body], durable=True)

    def _read(self, data: bytes) -> None:
        first, newline, rest = data.partition(b"\n")
        if first + newline != _FORMAT + _VERSION:
            self.precious = first.startswith(_FORMAT) and first.removeprefix(_FORMAT).isdigit() and bool(newline)
            raise ValueError("from a later release" if self.precious else "damaged")
        size, stream = 8 + LikeliestTable.size(_PLACES), zlib.decompressobj()
        try:
            body = stream.decompress(rest[32:], size + 1)
        except zlib.error:
            raise ValueError("damaged") from None
        if len(body) != size or not stream.eof:
            raise ValueError("damaged")
        if rest[:32] != self._digest():
            self.precious = True
            raise ValueError("for another tokenizer")
        self.tokens = int.from_bytes(body[:8], "little")
        self.table = LikeliestTable(_PLACES, bytearray(memoryview(body)[8:]))

    def _digest(self) -> bytes:
        return hashlib.sha256(msgspec.msgpack.encode(self._pieces)).digest()


@contextmanager
def opened_to_learn(files: ModelFiles) -> Iterator[StoredTable]:
    """It has a table. Raises StartupError, rather than lose an earlier run, one beside it, or this one."""
    path = kept_path(files.checkpoint, _KIND)
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_suffix(".lock").open("w")
    with lock:
        with _explained(path):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stored = StoredTable(files)
        if stored.precious:
            raise StartupError(f"Move {path} away, or {_ELSEWHERE}.")
        stored.table = stored.table or LikeliestTable(_PLACES)
        stored.save()
        yield stored


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise StartupError(f"Another asyncspec learn is writing to {path}.") from None
    except OSError as error:
        raise StartupError(f"The table cannot be kept in {path.parent} ({error.strerror}); {_ELSEWHERE}.") from None
