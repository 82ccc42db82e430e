"""The step thread's side of a sequence's grammar."""

from collections.abc import Sequence

from triolet.model.runtime.interface import TokenMask
from triolet.scheduler.batch import Span
from triolet.server.engine.messages import MaskRequest


class MaskState:
    """One sequence's place in the exchange for masks."""

    def __init__(self, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self.masks: Sequence[TokenMask] = ()  # empty until the latest request is answered
        self.forced: Sequence[Sequence[int]] = ()  # as in `Masks`
        self._asked_at = 0  # the position that it was for
        self._drafts: tuple[int, ...] = ()

    def ask(self, span: Span, tokens: list[int]) -> MaskRequest | None:
        """At most once for a position, so an answer is never taken for another request's."""
        if self._asked_at == len(tokens):
            return None
        new = tuple(tokens[self._asked_at or self._prompt_length :])
        self._asked_at, self._drafts = len(tokens), _drafts_of(span)
        self.masks = self.forced = ()
        return MaskRequest(span.sequence_id, new, self._drafts)

    def forced_after(self, tokens: list[int]) -> Sequence[int]:
        """What is left of a run of forced tokens, if the latest token began one."""
        index = len(tokens) - 1 - self._asked_at
        run = self.forced[index] if 0 <= index < len(self.forced) else ()
        return run[1:] if run and run[0] == tokens[-1] else ()

    def has_masks(self, span: Span) -> bool:
        return bool(self.masks) and self._drafts[: span.drafts] == _drafts_of(span)

    def masks_by_row(self, span: Span, end_row: int) -> dict[int, TokenMask]:
        """The span's draws are its last logit rows, which end before `end_row`."""
        rows = range(end_row - span.drafts - 1, end_row)
        return dict(zip(rows, self.masks, strict=False))


def _drafts_of(span: Span) -> tuple[int, ...]:
    return span.tokens[len(span.tokens) - span.drafts :]
