"""Writes a batch as one run of int32, which is all that a device or another rank needs of it."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, chain
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet.arithmetic import ceil_div, round_up
from triolet.kernels.interface import BLOCK_SIZE
from triolet.model.runtime.image_staging import ImageColumns, write_images
from triolet.model.runtime.interface import Capacity
from triolet.scheduler.adapter_slots import NO_SLOT
from triolet.scheduler.batch import PLACEHOLDER, Batch, StateStep

Replay = Literal["exact", "padded", "off"]
"""Whether a step is captured and replayed: at its own size, padded to a bucket, or not at all."""


class StepShape(NamedTuple):
    rows: int  # padding included
    logit_rows: int
    words: int  # of the inputs that are in use
    decoding: bool  # every sequence has one row
    replayed: bool
    has_images: bool = False
    adapters: tuple[int | None, ...] = ()  # what each slot must hold


class Sections(NamedTuple):
    """Where each input starts. It depends on the number of rows alone, as a replay needs."""

    logit_rows: int
    # Empty without adapters. Where each slot's rows start, and then the rows, sorted by slot:
    logit_adapters: int
    adapters: int
    tokens: int  # -1 - r stands for the token that the latest sampling chose in its row r
    positions: int
    slots: int
    table_starts: int
    span_starts: int
    # Empty unless the model has such layers:
    window_slots: int
    window_table_starts: int
    sources: int
    targets: int
    snapshots: int
    repeats: int
    # Empty unless it reads images, and needs these for them:
    image_rows: int
    ends: int
    coordinates: int
    tables: int  # of the KV pool, and then of the window pool


def sections_of(capacity: Capacity, rows: int) -> Sections:
    limits = capacity.limits
    windowed, stateful = (rows if has else 0 for has in (limits.window, limits.num_states))
    slots = limits.num_adapter_slots
    sizes = [
        limits.max_logit_rows,
        *(slots and slots + 1 + n for n in (limits.max_logit_rows, rows)),
    ]
    sizes += [*[rows] * 4, rows + 1, *[windowed] * 2, *[stateful] * 4]
    tower = limits.tower
    sizes += [rows, rows * bool(tower.whole_rows), 3 * rows * tower.has_axes] if tower else [0] * 3
    # Triton compiles again for an address of another alignment.
    return Sections._make(accumulate((round_up(size, 4) for size in sizes), initial=0))


def most_words(capacity: Capacity) -> int:
    limits, rows = capacity.limits, capacity.max_num_batched_tokens
    tables = limits.max_num_seqs * ceil_div(capacity.max_model_len, BLOCK_SIZE)
    tables += rows  # a row of padding has a table too
    return sections_of(capacity, rows).tables + tables * (2 if limits.window else 1)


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


class _TableJoiner:
    """A table changes once in 16 tokens, so its bytes are kept from the step before."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[tuple[int, ...], bytes]] = {}

    def join(self, keys: Sequence[int], tables: Sequence[tuple[int, ...]]) -> NDArray[np.int32]:
        entries = [
            old if old is not None and old[0] is table else (table, array("i", table).tobytes())
            for old, table in zip(map(self._tables.get, keys), tables, strict=True)
        ]
        self._tables = dict(zip(keys, entries, strict=True))
        return np.frombuffer(b"".join([packed for _, packed in entries]), np.int32)


class Stager:
    """Writes each batch into the input buffer, padded if it is to be."""

    def __init__(self, capacity: Capacity, replay: Replay) -> None:
        self._capacity = capacity
        self._replay = replay
        # These describe only the latest batch, so a sequence that leaves needs no release.
        self._logit_ends: dict[int, int] = {}
        self._tables, self._window_tables = _TableJoiner(), _TableJoiner()
        self._sections_of = cache(partial(sections_of, capacity))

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

        table_starts = (table_ends - table_lengths).repeat(lengths)
        positions = np.arange(len(tokens)) + (batch.starts + lengths - ends).repeat(lengths)
        logit_rows = np.arange(logit_ends[-1]) + (ends - logit_ends).repeat(logit_counts)

        decoding, most = len(tokens) == len(keys), self._capacity.max_num_batched_tokens
        rows = self._padded(len(tokens), limits.max_num_seqs if decoding else most)
        logit_count = self._padded(len(logit_rows), min(most, limits.max_logit_rows))
        at = self._sections_of(rows)
        if self._replay == "padded":
            out[: at.slots] = 0
        out[at.span_starts : at.window_slots] = len(tokens)
        _write(out, (at.logit_rows, logit_rows), (at.tokens, tokens), (at.positions, positions))
        _write(out, (at.span_starts, ends - lengths))

        tables = self._tables.join(keys, batch.blocks)
        pools = [(at.slots, at.table_starts, tables, limits.num_blocks)]
        if blocks := limits.num_window_blocks:
            # A trial batch, which no scheduler planned, has no tables or states but its blocks.
            own = batch.window_blocks
            tables = self._window_tables.join(keys, own) if own else tables % blocks
            pools.append((at.window_slots, at.window_table_starts, tables, blocks))
        entries, offsets = table_starts + positions // BLOCK_SIZE, positions % BLOCK_SIZE
        words = 0
        for slots_at, starts_at, tables, null_block in pools:
            slots = tables[entries] * BLOCK_SIZE + offsets
            _write(out, (slots_at, slots), (starts_at, table_starts + words))
            _write(out, (at.tables + words, tables))
            words += len(tables)
            if padding := rows - len(tokens):  # in the null block, which follows the pool
                out[slots_at + len(tokens) : slots_at + rows] = null_block * BLOCK_SIZE
                out[starts_at + len(tokens) : starts_at + rows] = np.arange(words, words + padding)
                out[at.tables + words : at.tables + words + padding] = null_block
                words += padding
        if limits.num_states:
            steps = batch.states or _trial_states(batch, limits.num_states)
            _write_states(out, at, steps, ends - lengths, lengths)
        has_images = False
        if limits.tower:
            columns = ImageColumns(
                out[at.image_rows : at.ends][:rows],
                out[at.ends : at.coordinates][:rows],
                out[at.coordinates : at.tables][: 3 * rows].reshape(-1, 3),
            )
            has_images = write_images(columns, batch, out[at.positions :][:rows], limits.tower)
        if count := limits.num_adapter_slots:
            of_rows = np.array(batch.adapter_slots or [NO_SLOT] * len(keys)).repeat(lengths)
            _write(out, (at.adapters, _by_slot(of_rows, count)))
            _write(out, (at.logit_adapters, _by_slot(of_rows[logit_rows], count)))
        flags = decoding, self._replay != "off", has_images
        shape = StepShape(rows, logit_count, at.tables + words, *flags, batch.adapters)
        return Staged(shape, positions[logit_rows] + 1, table_starts[logit_rows])

    def _padded(self, rows: int, most: int) -> int:
        if self._replay != "padded" or not rows:
            return rows
        buckets = buckets_up_to(most)
        return buckets[bisect_left(buckets, rows)]


def _write(out: NDArray[np.int32], *columns: tuple[int, NDArray[Any]]) -> None:
    for start, values in columns:
        out[start : start + len(values)] = values


def _by_slot(slots: NDArray[np.int_], count: int) -> NDArray[np.int_]:
    """Rows with no adapter sort first, and so come before the first slot's start."""
    rows = slots.argsort(kind="stable")
    return np.concatenate([slots[rows].searchsorted(np.arange(count + 1)), rows])


def _write_states(
    out: NDArray[np.int32],
    at: Sections,
    steps: Sequence[StateStep],
    firsts: NDArray[np.int_],
    lengths: NDArray[np.int_],
) -> None:
    sources, targets, snapshots, repeats = zip(*steps, strict=True)
    out[at.sources : at.repeats], out[at.repeats : at.image_rows] = -1, 0
    _write(
        out, (at.sources, np.repeat(sources, lengths)), (at.targets, np.repeat(targets, lengths))
    )
    out[at.repeats + firsts] = repeats
    for first, own in zip(firsts.tolist(), snapshots, strict=True):
        for row, slot in own:
            out[at.snapshots + first + row] = slot


def _trial_states(batch: Batch, slots: int) -> list[StateStep]:
    spans = zip(batch.sequence_ids, batch.starts, strict=True)
    return [StateStep(key % slots if start else -1, key % slots) for key, start in spans]


def spans_of(capacity: Capacity, rows: int) -> int:
    return min(rows, capacity.limits.max_num_seqs)
