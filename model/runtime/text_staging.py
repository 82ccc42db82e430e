"""Writes an encoder's texts as one run of int32."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet.arithmetic import round_up
from triolet.kernels.interface import BLOCK_SIZE
from triolet.model.networks.pipeline import PoolingMode
from triolet.scheduler.batch import Job


class TextSections(NamedTuple):
    """Where each input starts. It depends on the number of rows alone, as a replay needs."""

    tokens: int
    token_types: int
    table_rows: int
    positions: int
    slots: int
    table_starts: int
    ends: int
    span_starts: int
    weights: int  # float32: a column for each mode of pooling, `round_up(rows, 4)` apart
    end: int


@attrs.frozen(kw_only=True)
class TextStager:
    """Block tables need no staging: a text's blocks are consecutive, and table entry i is block i.
    The entries after the last block are for rows of padding, and name the null block."""

    pooling: Sequence[PoolingMode]
    null_block: int
    table_positions: int  # of each token type
    token_types: int
    padding_token: int | None

    def sections(self, rows: int) -> TextSections:
        # Triton compiles again for an address of another alignment.
        column = round_up(rows, 4)
        sizes = [*[column] * 7, round_up(rows + 1, 4), column * len(self.pooling)]
        return TextSections._make(accumulate(sizes, initial=0))

    def stage(self, out: NDArray[np.int32], jobs: Sequence[Job], rows: int, block: int) -> None:
        """Their blocks begin at `block`. Rows past theirs are padding."""
        lengths = np.array([len(job.prompt) for job in jobs])
        starts, blocks = lengths.cumsum() - lengths, -(-lengths // BLOCK_SIZE)
        tokens = np.concatenate([job.prompt for job in jobs])
        given = b"".join([job.token_types or bytes(len(job.prompt)) for job in jobs])
        types = np.minimum(np.frombuffer(given, np.uint8), self.token_types - 1, dtype=np.int32)
        count, at = len(tokens), self.sections(rows)
        numbered = positions = np.arange(count) - starts.repeat(lengths)
        if (padding := self.padding_token) is not None:
            counted = np.concatenate([[0], (tokens != padding).cumsum()])
            numbered = (counted[1:] - counted[starts].repeat(lengths)) * (
                tokens != padding
            ) + padding
        tables, ends = (block + blocks.cumsum() - blocks).repeat(lengths), lengths.repeat(lengths)
        spare = self.null_block + np.arange(rows - count)
        for start, values, padded in (
            (at.tokens, tokens, 0),
            (at.token_types, types, 0),
            (at.table_rows, types * self.table_positions + numbered, 0),
            (at.positions, positions, 0),
            (at.slots, tables * BLOCK_SIZE + positions, self.null_block * BLOCK_SIZE),
            (at.table_starts, tables, spare),
            (at.ends, ends, 1),
        ):
            out[start : start + count], out[start + count : start + rows] = values, padded
        out[at.span_starts : at.weights] = count
        out[at.span_starts : at.span_starts + len(jobs)] = starts
        firsts = np.array([job.unpooled for job in jobs]).repeat(lengths)
        weights = out[at.weights : at.end].view(np.float32).reshape(len(self.pooling), -1)
        for mode, column in zip(self.pooling, weights, strict=True):
            column[:count] = _weights(mode, positions, firsts, ends)


def _weights(
    mode: PoolingMode, positions: NDArray[np.int_], firsts: NDArray[np.int_], ends: NDArray[np.int_]
) -> NDArray[np.generic]:
    """Each row's share of its text's vector. The rows from `firsts` up to `ends` are pooled."""
    is_pooled, count = positions >= firsts, ends - firsts
    weights: NDArray[np.generic]
    if mode in ("cls", "lasttoken"):
        weights = np.equal(positions, firsts if mode == "cls" else ends - 1)
    elif mode == "weightedmean":  # by position, counted from 1
        weights = is_pooled * (positions + 1) / (count * (firsts + ends + 1) / 2)
    else:
        weights = is_pooled / (np.sqrt(count) if mode == "mean_sqrt_len_tokens" else count)
    return weights
