"""What the routes that pool have in common: how texts are given and cut, and their usage."""

from collections.abc import Sequence
from typing import Any, Literal

import attrs

from triolet.server.api.dialects.base import PoolingRoute
from triolet.server.api.dialects.fields import JsonObject
from triolet.server.common.errors import invalid
from triolet.server.engine.pooling import PoolingInputs
from triolet.server.text.pooled_texts import Text, Texts

SIDES: dict[str, Literal["left", "right"]] = {
    "left": "left",
    "start": "left",
    "right": "right",
    "end": "right",
}


@attrs.frozen(kw_only=True)
class TextFields:
    model: str | None = None
    truncate: bool | str | None = None  # Cohere's are NONE, START and END
    truncation: bool | None = None  # Jina's and Voyage's name for it
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    add_special_tokens: bool | None = None
    priority: int = 0
    cache_salt: str | None = None


def one_or_many(given: str | list[Any], param: str) -> Sequence[Text]:
    """A text, a list of ids, or a list of either."""
    if given == []:
        raise invalid(param, "must not be empty")
    return [given] if isinstance(given, str) or type(given[0]) is int else given


class TextRoute(PoolingRoute):
    def _inputs(self, fields: TextFields, **texts: Any) -> PoolingInputs:
        asked, side, keep = fields.truncate, fields.truncation_side, fields.truncate_prompt_tokens
        if side is not None and side not in ("left", "right"):
            raise invalid("truncation_side", "must be left or right")
        if isinstance(asked, str):
            if (word := asked.lower()) not in ("none", *SIDES):
                raise invalid("truncate", "must be true, false, NONE, START or END")
            asked, side = word != "none", side or SIDES.get(word)
        if keep is not None and keep < -1:
            raise invalid("truncate_prompt_tokens", "must be 1 or more, or -1")
        asked = True if keep else fields.truncation if asked is None else asked
        given = Texts(
            add_special_tokens=fields.add_special_tokens,
            truncate=self.core.pooler.truncates(asked),
            keep=keep if keep and keep > 0 else None,
            side=SIDES[side or "right"],
            **texts,
        )
        return PoolingInputs(given, fields.priority, fields.cache_salt)

    def _reply(self, **fields: Any) -> JsonObject:
        tokens = sum([len(job.prompt) for job in self.request.jobs])
        head = {"id": self.id, "object": "list", "created": self.created, "model": self.core.name}
        return head | fields | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
