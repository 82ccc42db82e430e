"""The values that go into and come out of the scheduler.

Here and in the step loop, those made for every sequence in every step are named tuples, which cost
a third of what a frozen attrs class does to make.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import attrs

PLACEHOLDER = -1
"""In a span: the token that the previous step sampled for this sequence, still on the device."""

FAILED = -1
"""In a step's results: this row's logits were not finite."""

Ending = Literal["stop", "length", "error"]


@attrs.frozen
class Job:
    """What the scheduler needs to know of a sequence. The choices of one prompt share it."""

    prompt: Sequence[int]
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    score_prompt: bool = False
    digests: tuple[bytes, ...] = ()  # of the prompt's first blocks, so that no step hashes them


class Span(NamedTuple):
    """One sequence's rows in a step. A snapshot: nothing that happens later changes it."""

    sequence_id: int
    start: int  # position of the first row
    tokens: tuple[int, ...]
    blocks: tuple[int, ...]  # covers positions 0 to `end`
    logit_rows: int  # this many of the last rows need logits
    drafts: int = 0  # this many of the last tokens are guesses

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@attrs.frozen
class Batch:
    number: int
    spans: tuple[Span, ...]
    started: tuple[int, ...] = ()  # sequences that left the queue for the first time
    cost: float = 0.0  # in the unit of budget.py


class Progress(NamedTuple):
    """What a step did for one sequence. Rows index the step's logit rows."""

    sequence_id: int
    first_row: int
    scored: int  # rows that scored a prompt token; they come first
    generated: int  # rows whose token was appended
    cached_tokens: int
    ending: Ending | None


@attrs.frozen
class Limits:
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_logit_rows: int  # at least max_num_seqs
    max_draft_rows: int = 0  # drafts may fill a step up to this many rows
    attention_cost: float = 0.0  # of one row reading one position, in the unit of budget.py


@attrs.frozen(kw_only=True)
class Statistics:
    """The engine at one moment. Token counts and `preemptions` are totals since it opened."""

    running: int
    waiting: int
    prefilling: int  # those of `running` that have produced no token yet
    kv_blocks_used: int
    kv_blocks_cached: int  # free, but still reusable by a matching prefix
    kv_blocks_total: int
    preemptions: int
    prompt_tokens: int
    cached_prompt_tokens: int
    generated_tokens: int
    draft_tokens: int
    accepted_draft_tokens: int
