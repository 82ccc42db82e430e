"""The step thread's side of grammars: asking for masks, and doing without late ones."""

from collections.abc import Sequence

from triolet.model.runtime.interface import TokenMask
from triolet.scheduler.batch import Batch, Span
from triolet.scheduler.scheduler import Scheduler
from triolet.server.engine.messages import MaskRequest, Masks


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


class MaskStates:
    """Those of every sequence that has a grammar or a thinking budget."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._states: dict[int, MaskState] = {}

    def add(self, sequence_id: int, prompt_length: int) -> None:
        self._states[sequence_id] = MaskState(prompt_length)

    def release(self, sequence_id: int) -> None:
        self._states.pop(sequence_id, None)

    def receive(self, answer: Masks) -> None:
        if state := self._states.get(answer.sequence_id):
            state.masks, state.forced = answer.masks, answer.forced
            self._scheduler.resume(answer.sequence_id)

    def forced_after(self, sequence_id: int, tokens: list[int]) -> Sequence[int]:
        state = self._states.get(sequence_id)
        return state.forced_after(tokens) if state else ()

    def ask(self, batch: Batch) -> tuple[MaskRequest, ...]:
        requests = [state.ask(span, tokens) for _, span, state, tokens in self._drawing(batch)]
        return tuple(filter(None, requests))

    def drawing_ids(self, batch: Batch) -> list[int]:
        return [span.sequence_id for _, span, _, _ in self._drawing(batch)]

    def is_awaited(self, sequence_id: int) -> bool:
        return sequence_id in self._states and not self._states[sequence_id].masks

    def pause_late(self, batch: Batch) -> None:
        for _, span, state, _ in self._drawing(batch):
            if not state.has_masks(span):
                self._scheduler.pause(span.sequence_id)
                if state.masks:  # they were for other drafts
                    self._scheduler.resume(span.sequence_id)

    def by_row(self, batch: Batch, end_rows: Sequence[int]) -> dict[int, TokenMask]:
        masks: dict[int, TokenMask] = {}
        for index, span, state, _ in self._drawing(batch):
            masks |= state.masks_by_row(span, end_rows[index])
        return masks

    def _drawing(self, batch: Batch) -> list[tuple[int, Span, MaskState, list[int]]]:
        """The spans that draw under a mask, once the token before the draw is known."""
        return [
            (index, span, self._states[span.sequence_id], tokens)
            for index, span, tokens in self._scheduler.spans_of(batch, self._states)
            if span.end - span.drafts == len(tokens)
        ]


def _drafts_of(span: Span) -> tuple[int, ...]:
    return span.tokens[len(span.tokens) - span.drafts :]
