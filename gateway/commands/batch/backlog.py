"""The lines that are not in the output yet. They wait on disk, so that memory does not grow with the file."""

import sqlite3
from collections.abc import Collection, Iterator

from msgspec.structs import astuple

from gateway.commands.batch.lines import Line

_COLUMNS = ", ".join(Line.__struct_fields__)
_WRITE_BYTES = 2**20  # of replies that are taken at once


class Backlog:
    """A database without a name, which SQLite keeps in an unlinked file. So nothing outlives even a killed job."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._run = self._database.execute
        self._run("PRAGMA journal_mode = OFF")
        self._run(
            "CREATE TABLE lines (number INTEGER PRIMARY KEY, id UNIQUE, custom_id UNIQUE, url, model, body, fault)"
        )
        self._run("CREATE TABLE replies (number INTEGER PRIMARY KEY, data)")

    def close(self) -> None:
        self._database.close()

    def __len__(self) -> int:
        return int(self._run("SELECT count(*) FROM lines").fetchone()[0])

    def __iter__(self) -> Iterator[Line]:
        """In order. Lines may be removed meanwhile."""
        number = 0
        query = f"SELECT {_COLUMNS} FROM lines WHERE number > ? ORDER BY number LIMIT 1"
        while row := self._run(query, [number]).fetchone():
            number = row[0]
            yield Line(*row)

    def add(self, line: Line) -> None:
        """A repeat loses its custom_id, or its error would replace the first line's reply for whoever joins on it."""
        if line.custom_id and (
            earlier := self._run("SELECT number FROM lines WHERE custom_id = ?", [line.custom_id]).fetchone()
        ):
            fault = f"Its custom_id, {line.custom_id.decode()}, is already that of line {earlier[0]}."
            line = Line(line.number, line.id, fault=fault)
        self._run(f"INSERT INTO lines ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)", astuple(line))

    def remove(self, line_id: str) -> None:
        self._run("DELETE FROM lines WHERE id = ?", [line_id])

    def __contains__(self, line_id: str) -> bool:
        return bool(self._run("SELECT 1 FROM lines WHERE id = ?", [line_id]).fetchone())

    def has_custom_ids(self) -> bool:
        return bool(self._run("SELECT 1 FROM lines WHERE custom_id IS NOT NULL").fetchone())

    def foreign_model(self, served: Collection[str]) -> str | None:
        """The first model that a line names, if no line names one that is served."""
        if any(self._run("SELECT 1 FROM lines WHERE model = ?", [name]).fetchone() for name in served):
            return None
        row = self._run("SELECT model FROM lines WHERE model != '' ORDER BY number LIMIT 1").fetchone()
        return row[0] if row else None

    def answer(self, line: Line, reply: bytes) -> None:
        self._run("INSERT INTO replies VALUES (?, ?)", [line.number, reply])

    def take_replies(self) -> bytes:
        """Removes answered lines from the front."""
        taken = bytearray()
        query = "SELECT number, data FROM replies WHERE number = (SELECT min(number) FROM lines)"
        while len(taken) < _WRITE_BYTES and (row := self._run(query).fetchone()):
            taken += row[1]
            for table in "lines", "replies":
                self._run(f"DELETE FROM {table} WHERE number = ?", row[:1])
        return bytes(taken)
