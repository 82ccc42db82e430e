"""The values that go into and come out of the scheduler.

What a step has for every sequence is kept in columns: a field has an entry for each of them. That
spares building named objects for each of hundreds of sequences in every step.
"""

from collections.abc import Iterable, Mapping, Sequence
from operator import add
from typing import Any, Literal, NamedTuple

import attrs

PLACEHOLDER = -1
"""In a span: the token that the previous step sampled for this sequence, still on the device."""

FAILED = -1
"""In a step's results: this row's logits were not finite."""

DEAD_END = -2
"""Likewise: they were finite, but the request's own settings forbid every token."""

Ending = Literal["stop", "length", "error", "dead end"]


class Tile(NamedTuple):
    """An image, or a part of one, that the vision tower encodes into a run of a prompt's rows."""

    start: int
    length: int
    grid: tuple[int, int]  # its rows and columns of patches
    digest: bytes  # of its content and the request's salt
    shift: int = 0  # by which rotary positions lag after it
    pixels: Any = None

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]


class Adapter(NamedTuple):
    """One of the engine's LoRA adapters."""

    number: int
    digest: bytes  # of its content


@attrs.frozen
class Job:
    """What the scheduler needs to know of a sequence. The choices of one prompt share it."""

    prompt: Sequence[int]
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    score_prompt: bool = False
    digests: tuple[bytes, ...] = ()  # of the prompt's first blocks, so that no step hashes them
    # Its output is a vector, not tokens. `max_tokens` is then 0.
    pooled: bool = False
    token_types: bytes = b""  # one for each token, unless all are 0
    unpooled: int = 0  # this many of the first tokens are read, but left out of the pooling
    tiles: tuple[Tile, ...] = ()  # in order. The prompt does not end in one
    adapter: Adapter | None = None  # the same for all the jobs of a request


class Span(NamedTuple):
    """One sequence's rows in a step: its entry in each column of a `Batch`."""

    sequence_id: int
    start: int  # position of the first row
    tokens: tuple[int, ...]
    blocks: tuple[int, ...]  # covers positions 0 to `end`
    logit_rows: int  # this many of the last rows need logits
    drafts: int = 0  # this many of the last tokens are guesses

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


SpanFields = tuple[int, int, tuple[int, ...], tuple[int, ...], int, int]
"""A `Span` as a plain tuple, which is cheaper to make."""


class StateStep(NamedTuple):
    """The slots that one span's recurrent state is read from and written to."""

    source: int  # -1 for the state before any token
    target: int
    snapshots: tuple[tuple[int, int], ...] = ()  # (row of the span, slot for the state after it)
    repeats: bool = False  # the source already includes the span's one row, whose draw was dropped


class TextStep(NamedTuple):
    """An encoder's work on one text. A pass goes over all the text's tokens before the next pass
    begins, so the place of a token in a pass is `pass * length + position`."""

    job: Job
    slot: int | None = None  # where its state is kept between steps; None if it runs whole
    places: range = range(0)  # with a slot: those that this step computes


class TileStep(NamedTuple):
    """The tower's work on one tile, in places as for a `TextStep`. It runs before the spans."""

    sequence_id: int
    tile: Tile
    slot: int
    places: range
    blocks: tuple[int, ...]  # where its encoded rows go


class TileRows(NamedTuple):
    """The last tile that begins at or before a span. No other begins inside the span."""

    tile: Tile
    blocks: tuple[int, ...]  # of its encoded rows; none if the span is past it


@attrs.frozen
class Batch:
    """A step's spans, as columns. A snapshot: nothing that happens later changes it."""

    sequence_ids: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    tokens: tuple[tuple[int, ...], ...] = ()
    blocks: tuple[tuple[int, ...], ...] = ()
    logit_rows: tuple[int, ...] = ()
    drafts: tuple[int, ...] = ()
    # Only for a model with such layers. A window's table means nothing before the window.
    window_blocks: tuple[tuple[int, ...], ...] = attrs.field(default=(), kw_only=True)
    states: tuple[StateStep, ...] = attrs.field(default=(), kw_only=True)
    # Only for an encoder, in place of starts, tokens and blocks. Whole texts come first.
    texts: tuple[TextStep, ...] = attrs.field(default=(), kw_only=True)
    # Only for a model that reads images. A batch may have pieces of tiles and no span.
    tile_steps: tuple[TileStep, ...] = attrs.field(default=(), kw_only=True)
    tile_rows: tuple[TileRows | None, ...] = attrs.field(default=(), kw_only=True)
    # Only for an engine with adapters: each span's slot or else -1, and each slot's adapter.
    adapter_slots: tuple[int, ...] = attrs.field(default=(), kw_only=True)
    adapters: tuple[int | None, ...] = attrs.field(default=(), kw_only=True)
    only_pooled: bool = attrs.field(default=False, kw_only=True)  # so no row needs a token drawn
    number: int = attrs.field(default=0, kw_only=True)
    # Sequences that left the queue for the first time.
    started: tuple[int, ...] = attrs.field(default=(), kw_only=True)
    cost: float = attrs.field(default=0.0, kw_only=True)  # in the unit of budget.py
    # By sequence: how many guesses its span may add. Its blocks have room for them.
    reserved: Mapping[int, int] = attrs.field(factory=dict, kw_only=True)
    spare_rows: int = attrs.field(default=0, kw_only=True)  # for all of them together
    spare_cost: float = attrs.field(default=0.0, kw_only=True)  # what is left of the budget

    @classmethod
    def of(cls, spans: Iterable[SpanFields], **fields: Any) -> "Batch":
        return cls(*zip(*spans, strict=True), **fields)

    def __len__(self) -> int:
        return len(self.sequence_ids)

    def __bool__(self) -> bool:
        return bool(self.sequence_ids or self.tile_steps)

    @property
    def rows(self) -> int:
        return sum(map(len, self.tokens))

    def with_drafts(self, drafts: Mapping[int, Sequence[int]]) -> "Batch":
        """`drafts` are by sequence, and within what is reserved."""
        runs = [tuple(drafts.get(key, ())) for key in self.sequence_ids]
        counts = tuple(map(len, runs))
        return attrs.evolve(
            self,
            tokens=tuple(map(add, self.tokens, runs)),
            logit_rows=tuple(map(add, self.logit_rows, counts)),
            drafts=counts,
            cost=self.cost + sum(counts),
        )

    def span(self, index: int) -> Span:
        return Span(
            self.sequence_ids[index],
            self.starts[index],
            self.tokens[index],
            self.blocks[index],
            self.logit_rows[index],
            self.drafts[index],
        )

    @property
    def spans(self) -> tuple[Span, ...]:
        return tuple(map(self.span, range(len(self))))


class Progress(NamedTuple):
    """What a step did, as columns, for each sequence that had logit rows and is still wanted."""

    sequence_ids: tuple[int, ...] = ()
    # The step's logit rows from `first_rows` up to `draw_rows` scored a token of the prompt. Those
    # from there up to `end_rows` drew a token that was appended.
    first_rows: tuple[int, ...] = ()
    draw_rows: tuple[int, ...] = ()
    end_rows: tuple[int, ...] = ()
    cached_tokens: tuple[int, ...] = ()
    endings: tuple[Ending | None, ...] = ()


@attrs.frozen(kw_only=True)
class TowerLimits:
    passes: int  # over a tile's patches
    group: int  # patches for each token; a piece has whole groups
    slots: int  # for the tiles that are being encoded
    blocks: int  # of encoded rows; enough for the largest tile
    cost: float  # of one patch in one pass, in the unit of budget.py
    attention_cost: float  # and more for each patch that it attends to
    # Unless this is 0, a tile's rows see each other, so they go in one step, which keeps this
    # many rows spare for them.
    whole_rows: int = 0
    has_axes: bool = False  # a row's rotary position is three coordinates


@attrs.frozen
class Limits:
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_logit_rows: int  # at least max_num_seqs
    max_draft_rows: int = 0  # drafts may fill a step up to this many rows
    attention_cost: float = 0.0  # of one row reading one position, in the unit of budget.py
    window: int = 0  # the longest of the layers whose blocks come from the window pool
    num_window_blocks: int = 0
    num_states: int = 0  # slots for recurrent states and their snapshots
    encoder_passes: int = 0  # over a text's tokens; 0 for a decoder
    num_text_slots: int = 0  # for the texts that an encoder takes several steps over
    tower: TowerLimits | None = None
    adapter_costs: tuple[float, ...] = ()  # what each LoRA adapter adds to the cost of a row
    num_adapter_slots: int = 0
    max_drafts: int = 15  # of one sequence in a step

    @property
    def whole_rows(self) -> int:
        return self.tower.whole_rows if self.tower else 0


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
    # All 0 unless the model has sliding-window layers, or recurrent ones. An encoder's states are
    # those of long texts that it is part of the way through.
    window_blocks_used: int = 0
    window_blocks_total: int = 0
    states_used: int = 0
    states_total: int = 0
    # All 0 unless the model reads images.
    image_slots_used: int = 0  # by tiles that are being encoded
    image_blocks_used: int = 0  # by encoded rows that a sequence has yet to read
    encoded_tiles: int = 0
    adapter_slots_used: int = 0  # by the LoRA adapters of running sequences
