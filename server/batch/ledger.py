"""The output file, which is also the record of what is done.

A record's id is `batch_req_LINE_DIGEST`. A rerun skips the lines that have one, after checking
by the digests that they are still the same lines.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from triolet.server.api.encoding import json_pieces
from triolet.server.batch.lines import BatchError, Line

_OPENING = b'{"id":"batch_req_'
_ID = re.compile(r"batch_req_(\d{1,10})_([0-9a-f]{16})")


class Ledger:
    """Appends records to the output, and knows which lines already have one."""

    def __init__(self, file: BinaryIO) -> None:
        self.done = self.failed = 0
        self._file = file
        self._bits = bytearray()  # one for each line of the input
        self._digests = 0

    def __contains__(self, line: Line) -> bool:
        byte, bit = divmod(line.number, 8)
        return byte < len(self._bits) and bool(self._bits[byte] >> bit & 1)

    def resume(self, lines: Iterable[Line]) -> int:
        """Take up an earlier run's records, and return how many lines the input has."""
        self._file.seek(0)
        whole = 0
        for number, raw in enumerate(self._file, start=1):
            if not raw.endswith(b"\n") and _OPENING.startswith(raw.rstrip(b"\0")[: len(_OPENING)]):
                break  # a crash cut it short, so its line is done again
            self._recall(raw, number)
            whole += len(raw)
        total = digests = 0
        for line in lines:
            total += 1
            digests += line.digest if line in self else 0
        if digests != self._digests:
            raise BatchError(f"{self._file.name} holds replies to other lines; name another output")
        self._file.truncate(whole)
        return total

    def _recall(self, raw: bytes, number: int) -> None:
        try:
            record = json.loads(raw)
            found, failed = _ID.fullmatch(record["id"]), record["error"] is not None
        except (ValueError, LookupError, TypeError):
            found = None
        if found is None or not raw.endswith(b"\n"):
            cause = f"line {number} of {self._file.name} is not a record of run-batch"
            raise BatchError(f"{cause}; name another output")
        byte, bit = divmod(int(found[1]), 8)
        self._bits += bytes(max(0, byte + 1 - len(self._bits)))
        self._bits[byte] |= 1 << bit
        self._digests += int(found[2], 16)
        self.done += 1
        self.failed += failed

    def add(self, line: Line, fields: dict[str, Any]) -> None:
        record = {"id": f"batch_req_{line.number}_{line.digest:016x}", **fields}
        self._file.writelines(map(str.encode, json_pieces(record)))
        self._file.write(b"\n")
        self._file.flush()
        self.done += 1
        self.failed += fields["error"] is not None


@contextmanager
def open_ledger(path: Path) -> Iterator[Ledger]:
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(f"another run is writing to {path}") from None
        yield Ledger(file)
        os.fsync(file.fileno())
