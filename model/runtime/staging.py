"""Writes a batch as one run of int32, which is all that a device or another rank needs of it."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet.arithmetic import ceil_div, round_up
from triolet.kernels.interface import BLOCK_SIZE
from triolet.model.runtime.interface import Capacity
from triolet.scheduler.batch import PLACEHOLDER, Batch, Span


class StepShape(NamedTuple):
    rows: int  # padding included
    logit_rows: int
    words: int  # of the inputs that are in use
    decoding: bool  # every sequence has one row
    replayed: bool


class Sections(NamedTuple):
    """Where each input starts. It depends on the number of rows alone, as a replay needs."""

    logit_rows: int
    tokens: int  # -1 - r stands for the token that the latest sampling chose in its row r
    positions: int
    slots: int
    table_starts: int
    span_starts: int
    tables: int


def sections_of(capacity: Capacity, rows: int) -> Sections:
    def aligned(words: int) -> int:  # Triton compiles again for an address of another alignment
        return round_up(words, 4)

    first, each = aligned(capacity.limits.max_logit_rows), aligned(rows)
    return Sections._make([0, *range(first, first + 5 * each, each), first + 5 * each + 4])


def most_words(capacity: Capacity) -> int:
    tables = capacity.limits.max_num_seqs * ceil_div(capacity.max_model_len, BLOCK_SIZE)
    return sections_of(capacity, capacity.max_num_batched_tokens).tables + tables


def buckets_up_to(sequences: int) -> tuple[int, ...]:
    """Decode steps are padded to these numbers of rows, so that few graphs serve them all."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, sequences, 16))
    return (*(size for size in sizes if size < sequences), sequences)


class Stager:
    """Writes each batch into the input buffer, padded if it is to be replayed.

    With no `buckets`, every step is replayed at its own size; with some, only decode steps.
    """

    def __init__(self, capacity: Capacity, buckets: Sequence[int] | None) -> None:
        self.has_placeholders = False
        self._capacity = capacity
        self._buckets = buckets
        # Both describe only the latest batch, so a sequence that leaves needs no release.
        self._logit_ends: dict[int, int] = {}
        self._tables: dict[int, tuple[tuple[int, ...], bytes]] = {}
        self._padding = Span(-1, 0, (0,), (capacity.limits.num_blocks,), 0)  # in the null block

    def stage(self, batch: Batch, out: NDArray[np.int32]) -> StepShape:
        spans = batch.spans
        decoding, replayed = {len(span.tokens) for span in spans} == {1}, self._buckets is None
        if padded := bool(self._buckets and decoding):
            assert self._buckets is not None
            bucket = self._buckets[bisect_left(self._buckets, len(spans))]
            spans, replayed = spans + (self._padding,) * (bucket - len(spans)), True
        keys, starts, runs, blocks, logit_counts, _ = zip(*spans, strict=True)
        lengths = np.array(list(map(len, runs)))
        ends, logit_ends = lengths.cumsum(), np.cumsum(logit_counts)
        rows, tokens = int(ends[-1]), list(chain.from_iterable(runs))

        self.has_placeholders = PLACEHOLDER in tokens
        if self.has_placeholders:
            for key, last in zip(keys, (ends - 1).tolist(), strict=True):
                if tokens[last] == PLACEHOLDER:
                    tokens[last] = -self._logit_ends[key]
        self._logit_ends = dict(zip(keys, logit_ends.tolist(), strict=True))

        tables = np.frombuffer(self._join_tables(keys, blocks), np.int32)
        table_starts = np.cumsum([0, *map(len, blocks)])[:-1].repeat(lengths)
        positions = np.arange(rows) + (starts + lengths - ends).repeat(lengths)
        slots = tables[table_starts + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        logit_rows = np.arange(logit_ends[-1]) + (ends - logit_ends).repeat(logit_counts)
        logit_count = rows if padded else len(logit_rows)

        at = sections_of(self._capacity, rows)
        out[len(logit_rows) : logit_count] = 0
        out[at.span_starts : at.tables] = rows
        columns = (
            logit_rows,
            np.array(tokens),
            positions,
            slots,
            table_starts,
            ends - lengths,
            tables,
        )
        for start, values in zip(at, columns, strict=True):
            out[start : start + len(values)] = values
        return StepShape(rows, logit_count, at.tables + len(tables), decoding, replayed)

    def _join_tables(self, keys: Sequence[int], tables: Sequence[tuple[int, ...]]) -> bytes:
        """A table changes once in 16 tokens, so its bytes are kept from the step before."""
        entries = [
            old if old is not None and old[0] is table else (table, array("i", table).tobytes())
            for old, table in zip(map(self._tables.get, keys), tables, strict=True)
        ]
        self._tables = dict(zip(keys, entries, strict=True))
        return b"".join([packed for _, packed in entries])


def spans_of(capacity: Capacity, rows: int) -> int:
    return min(rows, capacity.limits.max_num_seqs)
