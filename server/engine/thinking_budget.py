"""Closes a reply's reasoning once its budget is spent, by masks that allow only the closer.

It needs no grammar. llguidance can count tokens too, but then it cannot take back a draft.
"""

from collections.abc import Sequence
from typing import Literal

import attrs
import numpy as np

from triolet.model.runtime.interface import TokenMask
from triolet.server.engine.messages import MaskRequest
from triolet.server.engine.request import Request
from triolet.server.text.call_formats import Thinking
from triolet.server.text.vocabulary import Vocabulary


def binding_budget(request: Request) -> Thinking | None:
    """None unless the reply could spend the budget and still have room for an answer."""
    thinking = request.reply_format.thinking
    if thinking is None or thinking.budget is None:
        return None
    room = max(job.max_tokens for job in request.jobs)
    return thinking if thinking.budget + len(thinking.closing) < room else None


@attrs.frozen
class _Place:
    stage: Literal["before", "inside", "after"]
    tail: bytes = b""  # enough of the latest text to find a marker in
    spent: int = 0
    closed: int = 0  # how many of the closer's tokens have just come


class ThinkingBudget:
    """Follows the sequences of one request."""

    def __init__(self, thinking: Thinking, vocabulary: Vocabulary) -> None:
        self._budget = thinking.budget or 0
        self._closing = thinking.closing
        self._opener = thinking.opener.strip().encode()
        self._closer = thinking.closer.strip().encode()
        self._vocabulary = vocabulary
        self._start = _Place("inside" if thinking.begun else "before")
        self._places: dict[int, _Place] = {}

    def narrow(self, request: MaskRequest, masks: Sequence[TokenMask]) -> tuple[TokenMask, ...]:
        """`masks` are for the next token, and for the one after each draft."""
        place = self._places.get(request.sequence_id, self._start)
        for token in request.tokens:
            place = self._after(place, token)
        self._places[request.sequence_id] = place
        places = [place]
        for draft in request.drafts:
            places.append(self._after(places[-1], draft))
        return tuple(map(self._narrowed, places, masks))

    def _after(self, place: _Place, token: int) -> _Place:
        if place.stage == "after":
            return place
        text = place.tail + self._vocabulary.piece(token)
        if place.stage == "before":
            if (text := text.lstrip()).startswith(self._opener):
                return _Place("inside", text[len(self._opener) :], place.spent)
            return _Place("before" if self._opener.startswith(text) else "after", text, place.spent)
        if self._closer in text:  # a model that opens another block gets no new budget
            return _Place("before", text.partition(self._closer)[2], place.spent)
        closed = place.closed if token == self._closing[place.closed] else 0
        closed = (closed + (token == self._closing[closed])) % len(self._closing)
        return _Place("inside", text[-max(4, len(self._closer)) :], place.spent + 1, closed)

    def _narrowed(self, place: _Place, mask: TokenMask) -> TokenMask:
        if place.stage != "inside" or place.spent < self._budget:
            return mask
        is_in_character = place.tail.decode(errors="replace").endswith("\ufffd")
        if is_in_character and place.spent < self._budget + 3:
            return mask
        word, bit = divmod(self._closing[place.closed], 32)
        only = np.zeros(len(mask), np.uint32)
        only[word] = int(mask[word]) & (1 << bit)
        return only.view(np.int32) if only[word] else mask
