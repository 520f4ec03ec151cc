"""Reads the header of one GGUF file with the gguf package, and checks it against the file's size."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from msgspec import Struct

_MAX_HEADER_BYTES = 100_000_000  # Gemma's, the largest in use, has 16 MB
_MAX_ENTRIES = 65_536  # tensors, and metadata keys
_MAX_ITEMS = 4_000_000  # of an array
_LENGTH = struct.Struct("<Q")


class Entry(Struct, frozen=True):
    path: Path
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # the slowest axis first, which is the reverse of the file's order
    offset: int
    row_bytes: int


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata, and the tensors by name. Raises OSError, or ValueError with a clause that names the cause."""
    with path.open("rb") as file:
        start = file.read(8)
    if not start.startswith(b"GGUF"):
        raise ValueError("it is a Git LFS pointer" if start == b"version " else "it is not a GGUF file")
    if start[4:] not in (b"\2\0\0\0", b"\3\0\0\0"):
        raise ValueError("it is not of GGUF version 2 or 3, little-endian")
    try:
        reader = _Reader(path)
        metadata = {name: field.contents() if field.data else field.parts[-1] for name, field in reader.fields.items()}
    except (struct.error, IndexError, OverflowError):
        raise ValueError("it is truncated or damaged within its header") from None
    except (KeyError, UnicodeError) as error:
        raise ValueError(f"its header is damaged ({error})") from None

    entries: dict[str, Entry] = {}
    end = 0
    for field in sorted(reader.tensor_fields, key=lambda field: int(field.parts[-1][0])):
        entry = _entry(path, field, int(reader.data_offset))
        if field.name in entries or entry.offset < end:
            raise ValueError(f"the tensor {field.name!r} has the name or the bytes of another")
        if (end := entry.offset + math.prod(entry.shape[:-1]) * entry.row_bytes) > len(reader.data):
            raise ValueError(f"it is truncated before the end of {field.name!r}")
        entries[field.name] = entry
    return metadata, entries


def _entry(path: Path, field: ReaderField, data_start: int) -> Entry:
    *_, dimensions, (number,), (offset,) = field.parts
    if number not in GGML_QUANT_SIZES:
        raise ValueError(f"the tensor {field.name!r} has the unknown type {number}")
    kind = GGMLQuantizationType(number)
    size, block_bytes = GGML_QUANT_SIZES[kind]
    if not 1 <= len(dimensions) <= 4 or not dimensions.all() or int(dimensions[0]) % size:
        raise ValueError(f"the tensor {field.name!r} has a shape that {kind.name} cannot hold")
    shape = tuple(dimensions.tolist()[::-1])
    return Entry(path, kind, shape, data_start + int(offset), shape[-1] // size * block_bytes)


class _Reader(GGUFReader):
    """The library believes every count, and makes two arrays for each token, in many seconds and a gigabyte."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > min(len(self.data), _MAX_HEADER_BYTES):
            raise IndexError(offset)
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(count, _MAX_ENTRIES, "metadata keys"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _at_most(count, _MAX_ENTRIES, "tensors"))

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.tensor_fields = fields

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """An array becomes one part, a list, with no index in the field's `data`."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        header = self.data.data[:_MAX_HEADER_BYTES]
        kind, count = struct.unpack_from("<IQ", header, orig_offs)
        count, position = _at_most(count, _MAX_ITEMS, "items in one array"), orig_offs + 12
        if kind != GGUFValueType.STRING:
            numbers = self._get(position, self.gguf_scalar_to_np[kind], count)
            return 12 + numbers.nbytes, [numbers.tolist()], [], [GGUFValueType.ARRAY]
        texts = []
        for _ in range(count):
            start = position + 8
            position = start + _LENGTH.unpack_from(header, position)[0]
            texts.append(str(header[start:position], "utf-8", "replace"))
        return position - orig_offs, [texts], [], [GGUFValueType.ARRAY]


def _at_most(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"its header claims {count:,} {what}, and the limit is {limit:,}")
    return count
