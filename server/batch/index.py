"""An earlier run's records, and which line of the input each of them still answers.

They are in a scratch database on disk, so that memory stays flat however many there are.
"""

import json
import sqlite3
from itertools import starmap

import attrs

from triolet.server.batch.lines import Line

_NEIGHBOURS = 16  # replies with one custom_id that are tried, in each place, for a line that moved


@attrs.frozen
class Entry:
    """What a record's id says of its line, and whether it holds a reply or an error."""

    number: int
    digest: str
    is_reply: bool

    def answers(self, line: Line) -> bool:
        return f"{attrs.evolve(line, number=self.number).digest:016x}" == self.digest


class Index:
    """A record leaves `records` when a line keeps it, so it hides no other from a search."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # a temporary file, behind a cache of 2 MB
        self._db.executescript(
            """CREATE TABLE records (number INTEGER PRIMARY KEY, digest, is_reply, custom_id);
            CREATE INDEX by_custom_id ON records (custom_id, number) WHERE is_reply;
            CREATE TABLE kept (line INTEGER PRIMARY KEY, digest, record INTEGER UNIQUE);"""
        )
        self._shift = 0  # how far back the latest line that had moved was found

    def close(self) -> None:
        self._db.close()

    def add(self, entry: Entry, custom_id: object) -> bool:
        """False if its line already has a record."""
        row = *attrs.astuple(entry), _key(custom_id)
        return bool(
            self._db.execute("INSERT OR IGNORE INTO records VALUES (?,?,?,?)", row).rowcount
        )

    def find(self, line: Line) -> Entry | None:
        """A record for this very text that no other line has kept. Only a reply may have moved."""
        if entry := self._first_for(line, "number = ?", line.number):
            return entry
        try:
            key = _key(json.loads(line.json_text)["custom_id"])
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        after, before = ">= ? ORDER BY number", "< ? ORDER BY number DESC"
        expected = line.number + self._shift
        # However many lines were put in above it, its reply is the first that is left.
        for side, number in ((after, expected), (before, expected), (after, 0)):
            near = f"is_reply AND custom_id = ? AND number {side} LIMIT {_NEIGHBOURS}"
            if entry := self._first_for(line, near, key, number):
                self._shift = entry.number - line.number
                return entry
        return None

    def _first_for(self, line: Line, condition: str, *values: object) -> Entry | None:
        query = f"SELECT number, digest, is_reply FROM records WHERE {condition}"
        entries = starmap(Entry, self._db.execute(query, values).fetchall())
        return next((entry for entry in entries if entry.answers(line)), None)

    def keep(self, entry: Entry, line: Line) -> None:
        row = line.number, f"{line.digest:016x}", entry.number
        self._db.execute("INSERT INTO kept VALUES (?,?,?)", row)
        self._db.execute("DELETE FROM records WHERE number = ?", [entry.number])

    def has_record(self, line: Line) -> bool:
        return bool(self._db.execute("SELECT 1 FROM kept WHERE line = ?", [line.number]).fetchall())

    def new_place(self, record: int) -> tuple[int, str] | None:
        """The number and digest of the line that has kept this record, if one has."""
        rows = self._db.execute("SELECT line, digest FROM kept WHERE record = ?", [record])
        return next(iter(rows.fetchall()), None)

    def first_lost_reply(self) -> str:
        """The custom_id, as JSON."""
        query = "SELECT custom_id FROM records WHERE is_reply ORDER BY number LIMIT 1"
        return str(self._db.execute(query).fetchone()[0])


def _key(custom_id: object) -> str:
    if isinstance(custom_id, float) and custom_id.is_integer():
        custom_id = int(custom_id)
    return json.dumps(custom_id)[:200]
