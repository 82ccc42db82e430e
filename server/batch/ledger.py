"""The output file, which is also the record of what is done.

A record's id is `batch_req_LINE_DIGEST`, and a reply's ends in `_MARK` for the model that wrote it.
A rerun skips the lines that have a record, which it knows by their digests even if they have moved.
"""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from triolet.server.api.encoding import json_pieces
from triolet.server.batch.index import Entry, Index
from triolet.server.batch.lines import BatchError, Line

_OPENING = b'{"id":"batch_req_'
_ID = re.compile(r"batch_req_(\d{1,10})_([0-9a-f]{16})(?:_([0-9a-f]{8}))?")


class Ledger:
    """Appends records to the output, and knows which lines an earlier run gave one.

    Call `resume`, which only reads; then `prune`; then `add`.
    """

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self.done = self.failed = 0
        self.outdated = 0  # records that `prune` will drop
        # Who wrote the earlier replies: a mark, which version 1 lacks, and the name in the body.
        self.authors: set[tuple[str | None, str | None]] = set()
        self._path = path
        self._resources = resources
        self._file: BinaryIO = resources.enter_context(path.open("a+b"))
        self._lock(self._file, path)
        self._index = resources.enter_context(closing(Index()))
        self._any_moved = False
        self._whole = 0  # bytes of whole records

    def _lock(self, file: BinaryIO, path: Path) -> None:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or it was just pruned
                return
        raise BatchError(f"another run is writing to {self._path}")

    def __contains__(self, line: Line) -> bool:
        return self._index.has_record(line)

    def resume(
        self, lines: Iterable[Line], *, retry_errors: bool = False, redo_changed: bool = False
    ) -> int:
        """Take up an earlier run's records, and return how many lines the input has."""
        records, replies = self._read_records()
        total = 0
        for line in lines:
            total += 1
            entry = self._index.find(line) if records else None
            if entry and (entry.is_reply or not retry_errors):
                self._index.keep(entry, line)
                self._any_moved |= entry.number != line.number
                self.done += 1
                self.failed += not entry.is_reply
        if (lost := replies - (self.done - self.failed)) and not redo_changed:
            raise BatchError(
                f"{lost} of the {replies} replies in {self._path} are to lines that have changed "
                f"or gone, the first with custom_id {self._index.first_lost_reply()}; "
                "name another output, or drop those replies with --redo-changed"
            )
        self.outdated = records - self.done
        return total

    def _read_records(self) -> tuple[int, int]:
        """Fill the index, and count the records and the replies among them."""
        records = replies = 0
        self._file.seek(0)
        for raw in self._file:
            if not raw.endswith(b"\n") and _OPENING.startswith(raw.rstrip(b"\0")[: len(_OPENING)]):
                break  # a crash cut it short, so its line is done again
            records += 1
            found, record = self._parse(raw, records)
            is_reply = record["error"] is None
            if not self._index.add(
                Entry(int(found[1]), found[2], is_reply), record.get("custom_id")
            ):
                cause = f"line {records} of {self._path} is a second record for one request"
                raise BatchError(f"{cause}; delete it, or name another output")
            if is_reply:
                self.authors.add((found[3], _model_in(record)))
            replies += is_reply
            self._whole += len(raw)
        return records, replies

    def _parse(self, raw: bytes, place: int) -> tuple[re.Match[str], dict[str, Any]]:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            record = json.loads(raw)
            if (found := _ID.fullmatch(record["id"])) and "error" in record and raw[-1:] == b"\n":
                return found, record
        cause = f"line {place} of {self._path} is not a record of run-batch"
        raise BatchError(f"{cause}; name another output")

    def prune(self) -> None:
        """Drop the outdated records, and renumber those whose lines have moved.

        At every moment the path has either the whole of the old file or the whole of the new.
        """
        target = self._path.resolve()
        draft = target.with_name(f".{target.name[:50]}.{target.stat().st_ino}.part")
        with suppress(OSError):  # a run that only appends needs no right to the folder
            draft.unlink()  # left by a crash
        self._file.truncate(self._whole)
        if not self.outdated and not self._any_moved:
            return
        self._resources.callback(draft.unlink, missing_ok=True)
        pruned = self._resources.enter_context(draft.open("xb"))
        self._lock(pruned, draft)
        shutil.copymode(target, draft)
        self._file.seek(0)
        for place, raw in enumerate(self._file, start=1):
            found, _ = self._parse(raw, place)
            if now := self._index.new_place(int(found[1])):
                pruned.write(raw.replace(found[0].encode(), _id(*now, found[3]).encode(), 1))
        pruned.flush()
        os.fsync(pruned.fileno())
        draft.replace(target)
        self._file.close()  # which frees its space
        self._file = pruned
        folder = os.open(target.parent, os.O_RDONLY)
        self._resources.callback(os.close, folder)
        os.fsync(folder)  # or a power cut could undo the rename, and with it every later record

    def add(self, line: Line, fields: dict[str, Any], mark: str | None = None) -> None:
        record = {"id": _id(line.number, f"{line.digest:016x}", mark), **fields}
        self._file.writelines(map(str.encode, json_pieces(record)))
        self._file.write(b"\n")
        self._file.flush()
        self.done += 1
        self.failed += fields["error"] is not None

    def sync(self) -> None:
        os.fsync(self._file.fileno())


def _id(number: int, digest: str, mark: str | None) -> str:
    return f"batch_req_{number}_{digest}" + (f"_{mark}" if mark else "")


def _model_in(record: dict[str, Any]) -> str | None:
    with suppress(LookupError, TypeError):
        return str(record["response"]["body"]["model"])
    return None


@contextmanager
def open_ledger(path: Path) -> Iterator[Ledger]:
    with ExitStack() as resources:
        yield (ledger := Ledger(path, resources))
        ledger.sync()
