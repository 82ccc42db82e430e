"""Trio's claim on one sequence, and the reports that it receives."""

import math
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

import trio

from triolet.model.runtime.interface import Score, Vectors
from triolet.server.common.errors import GenerationError
from triolet.server.engine.messages import MaskRequest

Outcome = Literal["stop", "length", "error"]


class Report(NamedTuple):
    """A sequence's news since its last report. With an ending, it is already released."""

    tokens: Sequence[int]
    scores: Sequence[Score]  # of those, if the request asked for logprobs
    prompt_scores: Sequence[Score]
    cached_tokens: int
    ending: Outcome | None
    error: GenerationError | None
    vector: Vectors | None = None  # with the ending of a pooled job


_Channel = tuple[trio.MemorySendChannel[Report], trio.MemoryReceiveChannel[Report]]


class Lease:
    """Trio's claim on one sequence, with its channel of reports.

    The step thread may hold the sequence until `released` is set.
    """

    def __init__(self, sequence_id: int, first_id: int) -> None:
        self.sequence_id = sequence_id
        self.first_id = first_id  # of its request
        self.mask_requests: trio.MemorySendChannel[MaskRequest] | None = None
        self.started = trio.Event()  # or ended, if it never started
        self._channel: _Channel | None = None
        self.released = trio.Event()
        self.release_sent = False
        self.submitted_at = time.monotonic()
        self.started_at: float | None = None
        # What its next report will have.
        self.tokens: list[int] = []
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []
        self.cached_tokens = 0
        self.vector: Vectors | None = None
        self.has_reported_a_token = False

    @property
    def channel(self) -> _Channel:
        """Made on first use: one request may queue thousands of sequences, and leave at once."""
        if self._channel is None:
            # Bounded all the same: a report carries at least one token or score, or the ending.
            self._channel = trio.open_memory_channel[Report](math.inf)
            if self.released.is_set():
                self._channel[0].close()
        return self._channel

    def take_report(self, ending: Outcome | None, error: GenerationError | None) -> Report:
        news = self.tokens, self.scores, self.prompt_scores, self.cached_tokens
        self.has_reported_a_token |= bool(self.tokens)
        self.tokens, self.scores, self.prompt_scores = [], [], []
        vector, self.vector = self.vector, None
        return Report(*news, ending, error, vector)

    def stop_reading(self) -> None:
        if self._channel is not None:
            self._channel[1].close()

    def end(self) -> None:
        if self._channel is not None:
            self._channel[0].close()
        self.started.set()
        self.released.set()
