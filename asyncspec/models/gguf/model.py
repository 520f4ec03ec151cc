"""A model in one GGUF file, or in the parts of a split one: its metadata and its tensors."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import msgspec
import numpy as np

from asyncspec.models.gguf.encodings import ENCODINGS
from asyncspec.models.gguf.header import Entry, read_header
from asyncspec.models.tensor import FLOAT_BYTES, Bytes, Tensor, Tensors, rows_in_file
from asyncspec.types.errors import StartupError

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")  # in the name of each part of a split file
REQUIRED: Any = object()


class GgufModel:
    def __init__(self, path: Path) -> None:
        """`path` may be any of the parts."""
        count = int(part[2]) if (part := PART.search(path.name)) else 0
        names = [PART.sub(f"-{number + 1:05}-of-{count:05}", path.name) for number in range(count)]
        self.paths = [path.with_name(name) for name in names] or [path]
        self.metadata: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}
        for number, each in enumerate(self.paths):
            try:
                self._add_part(each, number)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                raise StartupError(f"{each} cannot be loaded: {cause}.") from None
        if (stated := self.get("split.tensors.count", int, len(self.entries))) != len(self.entries):
            raise self.inconsistent(f"it should have {stated} tensors, and its parts hold {len(self.entries)}")

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        if key not in self.metadata:
            if default is REQUIRED:
                raise self.inconsistent(f"its metadata lacks {key}")
            return default
        try:
            return msgspec.convert(self.metadata[key], kind)
        except msgspec.ValidationError as error:
            raise self.inconsistent(f"{key} is wrong ({error})") from None

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise self.inconsistent(f"the tensor {name} is missing")
        return self.entries[name]

    def inconsistent(self, cause: str) -> StartupError:
        return StartupError(f"{self.paths[0]} cannot be loaded: {cause}.")

    def rare_types(self) -> list[str]:
        return sorted({entry.type.name for entry in self.entries.values()} - ENCODINGS.keys() - FLOAT_BYTES.keys())

    @contextmanager
    def open_tensors(self, names: list[str]) -> Iterator[Tensors]:
        with ExitStack() as stack:
            files = {path: stack.enter_context(path.open("rb")) for path in self.paths}
            yield {name: self._tensor(name, files[self.entry(name).path]) for name in names}

    def _add_part(self, path: Path, number: int) -> None:
        metadata, entries = read_header(path)
        stated = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if stated != (number, len(self.paths)):
            raise ValueError("it is a part of a split file, and its name does not end as -00001-of-00002.gguf should")
        if repeated := entries.keys() & self.entries.keys():
            raise ValueError(f"the tensor {min(repeated)!r} is in an earlier part too")
        self.metadata = metadata | self.metadata
        self.entries |= entries

    def _tensor(self, name: str, file: BinaryIO) -> Tensor:
        entry = self.entries[name]
        kind, read = entry.type.name, rows_in_file(file, entry.offset, entry.row_bytes)
        if kind in FLOAT_BYTES:
            return Tensor(entry.shape, kind, read)
        if kind in ENCODINGS and name.endswith(".weight") and len(entry.shape) > 1:
            return Tensor(entry.shape, ENCODINGS[kind], read)

        def widened(first: int, count: int) -> Bytes:
            return gguf.dequantize(read(first, count), entry.type).view(np.uint8)

        try:
            widened(0, 1)
        except NotImplementedError:
            raise self.inconsistent(f"the tensor {name} is {kind}, which the gguf package cannot widen") from None
        return Tensor(entry.shape, "F32", widened)
