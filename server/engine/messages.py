"""All that crosses between Trio and the step thread."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from triolet.model.runtime.interface import Sampled, SamplerSettings, TokenMask
from triolet.scheduler.batch import Job, Progress, Statistics
from triolet.server.common.errors import GenerationError


@attrs.frozen
class Submit:
    """One request's sequences, numbered from `first_id`."""

    first_id: int
    jobs: Sequence[Job]
    settings: Sequence[SamplerSettings]
    priority: int = 0
    masked: bool = False  # by a grammar or a thinking budget


class MaskRequest(NamedTuple):
    """After these new tokens: what may come next, and what may follow each draft?"""

    sequence_id: int
    tokens: tuple[int, ...]
    drafts: tuple[int, ...]


class Masks(NamedTuple):
    """The answer to a sequence's latest `MaskRequest`."""

    sequence_id: int
    masks: Sequence[TokenMask]
    forced: Sequence[Sequence[int]] = ()  # for each mask: the tokens that must come from there on


@attrs.frozen
class Abort:
    """End these sequences with an error, which their readers will raise."""

    sequence_ids: tuple[int, ...]
    error: GenerationError


@attrs.frozen
class Release:
    sequence_id: int


@attrs.frozen
class Stop:
    pass


Command = Submit | Masks | Abort | Release | Stop


@attrs.frozen
class Update:
    """One turn's news. `statistics` already reflects everything else in it.

    A sequence that has an ending or a failure is already released.
    """

    statistics: Statistics
    progress: Progress  # of the step that was committed
    sampled: Sampled  # by that step
    failures: tuple[tuple[int, GenerationError], ...] = ()
    started: tuple[int, ...] = ()
    released: tuple[int, ...] = ()
    mask_requests: tuple[MaskRequest, ...] = ()
    resting: bool = False  # the thread now sleeps until the next command
