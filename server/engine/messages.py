"""All that crosses between Trio and the step thread."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import attrs

from triolet.model.step import Sampled, SamplerSettings, TokenMask
from triolet.scheduler.batch import Ending, Job, Statistics


class Constraint(Protocol):
    """Limits one sequence's tokens. Once submitted, it belongs to the step thread alone.

    An exception from either method fails that sequence and no other.
    """

    def masks(self, drafts: Sequence[int]) -> Sequence[TokenMask | None]:
        """What may come next, and then what may follow each draft. Changes no state."""

    def advance(self, token: int) -> None: ...


@attrs.frozen
class Submission:
    job: Job
    settings: SamplerSettings
    constraint: Constraint | None = None


@attrs.frozen
class Submit:
    submissions: tuple[Submission, ...]


@attrs.frozen
class Release:
    sequence_id: int


@attrs.frozen
class Stop:
    pass


Command = Submit | Release | Stop


class Report(NamedTuple):
    """One step's news for one sequence. With an ending, the sequence is already released."""

    sequence_id: int
    tokens: Sequence[Sampled]
    prompt_scores: Sequence[Sampled]
    cached_tokens: int
    ending: Ending | None
    error: str = ""


@attrs.frozen
class Update:
    """One turn's news. `statistics` already reflects everything else in it."""

    statistics: Statistics
    reports: tuple[Report, ...] = ()
    started: tuple[int, ...] = ()
    released: tuple[int, ...] = ()
