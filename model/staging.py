"""Writes a batch as one run of int32, which is all that a device or another rank needs of it."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet.kernels.interface import BLOCK_SIZE
from triolet.model.step import Capacity
from triolet.scheduler.batch import PLACEHOLDER, Batch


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
        return -(-words // 4) * 4

    first, each = aligned(capacity.limits.max_logit_rows), aligned(rows)
    return Sections._make([0, *range(first, first + 5 * each, each), first + 5 * each + 4])


def most_words(capacity: Capacity) -> int:
    tables = capacity.limits.max_num_seqs * -(-capacity.max_model_len // BLOCK_SIZE)
    return sections_of(capacity, capacity.max_num_batched_tokens).tables + tables


def buckets_up_to(sequences: int) -> tuple[int, ...]:
    """Decode steps are padded to these numbers of rows, so that few graphs serve them all."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, sequences, 16))
    return (*(size for size in sizes if size < sequences), sequences)


class Stager:
    """With no `buckets`, every step is replayed at its own size; with some, only decode steps."""

    def __init__(self, capacity: Capacity, buckets: Sequence[int] | None) -> None:
        self.has_placeholders = False
        self._capacity = capacity
        self._buckets = buckets
        # Both describe only the latest batch, so a sequence that leaves needs no release.
        self._last_logit_row: dict[int, int] = {}
        self._tables: dict[int, tuple[tuple[int, ...], bytes]] = {}

    def stage(self, batch: Batch, out: NDArray[np.int32]) -> StepShape:
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        table_starts: list[int] = []
        span_starts: list[int] = []
        logit_rows: list[int] = []
        earlier_rows, self._last_logit_row = self._last_logit_row, {}
        earlier_tables, self._tables = self._tables, {}
        table_words, self.has_placeholders = 0, False
        for span in batch.spans:
            key, start, blocks, first = span.sequence_id, span.start, span.blocks, len(tokens)
            span_starts.append(first)
            tokens += span.tokens
            if tokens[first] == PLACEHOLDER:
                tokens[first], self.has_placeholders = -1 - earlier_rows[key], True
            if len(tokens) == first + 1:  # the usual case, kept short
                positions.append(start)
                slots.append(blocks[start // BLOCK_SIZE] * BLOCK_SIZE + start % BLOCK_SIZE)
                table_starts.append(table_words)
            else:
                places = range(start, span.end)
                positions += places
                slots += [blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in places]
                table_starts += [table_words] * len(places)
            if span.logit_rows:
                logit_rows += range(len(tokens) - span.logit_rows, len(tokens))
                self._last_logit_row[key] = len(logit_rows) - 1
            # A table changes once in 16 tokens, and converting it is most of the work here.
            if (table := earlier_tables.get(key)) is None or table[0] is not blocks:
                table = blocks, array("i", blocks).tobytes()
            self._tables[key] = table
            table_words += len(blocks)
        tables = b"".join([packed for _, packed in self._tables.values()])

        decoding, replayed = len(tokens) == len(batch.spans), self._buckets is None
        if self._buckets and decoding:
            replayed, null_block = True, self._capacity.limits.num_blocks
            padding = range(len(tokens), self._buckets[bisect_left(self._buckets, len(tokens))])
            tokens += [0] * len(padding)
            positions += [0] * len(padding)
            slots += [null_block * BLOCK_SIZE] * len(padding)
            table_starts += range(table_words, table_words + len(padding))
            tables += array("i", [null_block]).tobytes() * len(padding)
            span_starts += padding
            logit_rows += [0] * (len(tokens) - len(logit_rows))
        rows = len(tokens)
        span_starts += [rows] * (spans_of(self._capacity, rows) + 1 - len(span_starts))
        sections = sections_of(self._capacity, rows)
        columns = logit_rows, tokens, positions, slots, table_starts, span_starts
        for start, values in zip(sections, columns, strict=False):
            out[start : start + len(values)] = values
        words = sections.tables + len(tables) // 4
        out[sections.tables : words] = np.frombuffer(tables, np.int32)
        return StepShape(rows, len(logit_rows), words, decoding, replayed)


def spans_of(capacity: Capacity, rows: int) -> int:
    return min(rows, capacity.limits.max_num_seqs)
