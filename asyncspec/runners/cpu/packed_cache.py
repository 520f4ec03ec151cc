"""Keeps packed weights on disk, for when rounding them takes long.

An entry is a line with the format's version, a digest of all that the weights depend on, the matrices as they are in
memory, and their CRC-32. Any other file in its place is rebuilt.
"""

import hashlib
import logging
import zlib
from pathlib import Path

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.kept import FOLDER_VARIABLE, kept_path, write_atomically
from asyncspec.models.tensor import Bytes
from asyncspec.runners.cpu import _native
from asyncspec.runners.cpu.weights import Weights

logger = logging.getLogger(__name__)

_FORMAT = b"asyncspec packed weights, version 1\n"


class CacheEntry:
    """A model has one entry, so a newer one replaces the stale."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights, instruction_set: str) -> None:
        self.path = kept_path(checkpoint, "packed")
        # Two tunings of a model have one size, and images reset modification times. No program sets the time of change.
        files = [Path(_native.__file__), *checkpoint.weight_files()]
        stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, files)]
        forms = [(weight, table.packed) for weight, table in weights.tables.items()]
        self._header = _FORMAT + hashlib.sha256(repr((stamps, forms, instruction_set)).encode()).digest()

    def is_current(self) -> bool:
        try:
            with self.path.open("rb") as file:
                return file.read(len(self._header)) == self._header
        except OSError:
            return False

    def read_into(self, matrices: list[Bytes]) -> bool:
        """Returns whether the entry is sound."""
        try:
            with self.path.open("rb") as file:
                whole = file.read(len(self._header)) == self._header
                whole = whole and all(file.readinto(matrix.data) == matrix.size for matrix in matrices)
                if whole and file.read(5) == _checksum(matrices):
                    return True
        except OSError:
            pass
        logger.warning("%s is damaged, so the weights are packed anew.", self.path)
        return False

    def write(self, matrices: list[Bytes]) -> None:
        try:
            write_atomically(self.path, [self._header, *(matrix.data for matrix in matrices), _checksum(matrices)])
        except OSError as error:
            logger.warning(
                "The packed weights cannot be kept in %s (%s); set %s to another folder.",
                self.path.parent,
                error.strerror,
                FOLDER_VARIABLE,
            )


def _checksum(matrices: list[Bytes]) -> bytes:
    checksum = 0
    for matrix in matrices:
        checksum = zlib.crc32(matrix.data, checksum)
    return checksum.to_bytes(4, "little")
