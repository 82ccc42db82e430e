"""Writes a batch as one run of int32, which is all that a device or another rank needs of it."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet.arithmetic import ceil_div, round_up
from triolet.kernels.interface import BLOCK_SIZE
from triolet.model.runtime.interface import Capacity
from triolet.scheduler.batch import PLACEHOLDER, Batch

Replay = Literal["exact", "padded", "off"]
"""Whether a step is captured and replayed: at its own size, padded to a bucket, or not at all."""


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
    rows = capacity.max_num_batched_tokens
    return sections_of(capacity, rows).tables + tables + rows  # a row of padding has a table too


@cache
def buckets_up_to(most: int) -> tuple[int, ...]:
    """Steps are padded to these numbers of rows, so that few graphs serve them all."""
    sizes = [1, 2, 4, *range(8, 64, 8), 64]
    while sizes[-1] < most:  # eight for each doubling
        sizes.append(sizes[-1] + max(16, 2 ** (sizes[-1].bit_length() - 4)))
    return (*(size for size in sizes if size < most), most)


class Staged(NamedTuple):
    shape: StepShape
    # For each logit row:
    next_positions: NDArray[np.int_]
    table_starts: NDArray[np.int_]


class Stager:
    """Writes each batch into the input buffer, padded if it is to be."""

    def __init__(self, capacity: Capacity, replay: Replay) -> None:
        self._capacity = capacity
        self._replay = replay
        # Both describe only the latest batch, so a sequence that leaves needs no release.
        self._logit_ends: dict[int, int] = {}
        self._tables: dict[int, tuple[tuple[int, ...], bytes]] = {}

    def stage(self, batch: Batch, out: NDArray[np.int32]) -> Staged:
        keys, limits = batch.sequence_ids, self._capacity.limits
        counts = list(map(len, batch.tokens)), batch.logit_rows, list(map(len, batch.blocks))
        lengths, logit_counts, table_lengths = sizes = np.array(counts)
        ends, logit_ends, table_ends = sizes.cumsum(axis=1)
        runs = [
            (-self._logit_ends[key],) if run[0] == PLACEHOLDER else run
            for key, run in zip(keys, batch.tokens, strict=True)
        ]
        tokens = np.array(list(chain.from_iterable(runs)))
        self._logit_ends = dict(zip(keys, logit_ends.tolist(), strict=True))

        tables = np.frombuffer(self._join_tables(keys, batch.blocks), np.int32)
        table_starts = (table_ends - table_lengths).repeat(lengths)
        positions = np.arange(len(tokens)) + (batch.starts + lengths - ends).repeat(lengths)
        slots = tables[table_starts + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        logit_rows = np.arange(logit_ends[-1]) + (ends - logit_ends).repeat(logit_counts)

        decoding, most = len(tokens) == len(keys), self._capacity.max_num_batched_tokens
        rows = self._padded(len(tokens), limits.max_num_seqs if decoding else most)
        logit_count = self._padded(len(logit_rows), min(most, limits.max_logit_rows))
        at, words = sections_of(self._capacity, rows), len(tables) + rows - len(tokens)
        if self._replay == "padded":  # with rows in the null block, which follows the pool
            out[: at.slots] = 0
            out[at.slots : at.table_starts] = limits.num_blocks * BLOCK_SIZE
            out[at.table_starts : at.table_starts + rows] = np.arange(words - rows, words)
            out[at.tables + len(tables) : at.tables + words] = limits.num_blocks
        out[at.span_starts : at.tables] = len(tokens)
        columns = logit_rows, tokens, positions, slots, table_starts, ends - lengths, tables
        for start, values in zip(at, columns, strict=True):
            out[start : start + len(values)] = values
        shape = StepShape(rows, logit_count, at.tables + words, decoding, self._replay != "off")
        return Staged(shape, positions[logit_rows] + 1, table_starts[logit_rows])

    def _padded(self, rows: int, most: int) -> int:
        if self._replay != "padded" or not rows:
            return rows
        buckets = buckets_up_to(most)
        return buckets[bisect_left(buckets, rows)]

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
