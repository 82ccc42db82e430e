"""What the step thread keeps of each sequence in order to sample for it."""

from collections.abc import Sequence

from triolet.model.runtime.interface import LogitRow, SamplerSettings, TokenMask
from triolet.scheduler.batch import Span
from triolet.server.engine.messages import MaskRequest


class SamplingState:
    """One sequence's settings and penalty counts, and its place in the exchange for masks."""

    def __init__(self, settings: SamplerSettings, masked: bool) -> None:
        self.settings = settings
        self.masked = masked
        self.counts = settings.new_counts()
        self.masks: Sequence[TokenMask] = ()  # empty until the latest request is answered
        self._asked_at = 0  # the position that it was for
        self._drafts: tuple[int, ...] = ()

    def needs_masks(self, span: Span, tokens: list[int]) -> bool:
        """Whether the span draws under a grammar, and the token before its draw is known."""
        return self.masked and span.end - span.drafts == len(tokens)

    def ask(self, span: Span, tokens: list[int]) -> MaskRequest | None:
        """At most once for a position, so an answer is never taken for another request's."""
        if self._asked_at == len(tokens):
            return None
        new = tuple(tokens[self._asked_at or self.settings.prompt_length :])
        self._asked_at, self._drafts, self.masks = len(tokens), _drafts_of(span), ()
        return MaskRequest(span.sequence_id, new, self._drafts)

    def has_masks(self, span: Span) -> bool:
        return bool(self.masks) and self._drafts[: span.drafts] == _drafts_of(span)

    def rows(self, span: Span, tokens: list[int]) -> list[LogitRow]:
        history = tokens + list(_drafts_of(span)) if span.drafts else tokens
        masks = dict(enumerate(self.masks, start=self._asked_at))
        positions = range(span.end - span.logit_rows + 1, span.end + 1)
        return [LogitRow(self.settings, history, p, masks.get(p), self.counts) for p in positions]


def _drafts_of(span: Span) -> tuple[int, ...]:
    return span.tokens[len(span.tokens) - span.drafts :]
