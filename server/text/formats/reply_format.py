"""What one request's reply may hold besides text."""

from collections.abc import Mapping

import attrs

from triolet.server.text.call_formats import Thinking, Wrapping
from triolet.server.text.formats.parameters import Types
from triolet.server.text.tools import AllowedCalls


@attrs.frozen
class ReplyFormat:
    thinking: Thinking | None = None
    calls: AllowedCalls | None = None
    wrapping: Wrapping | None = None
    # The added tokens in all of these. The parser must see them, even those that are special.
    markers: tuple[str, ...] = ()
    # By tool and parameter, where the format needs them.
    types: Mapping[str, Mapping[str, Types]] = attrs.field(factory=dict, hash=False)

    @property
    def is_enforced(self) -> bool:
        """By a grammar. A thinking budget needs none."""
        return bool(self.calls and self.calls.enforced)

    def with_budget(self, tokens: int | None) -> "ReplyFormat":
        if self.thinking is None or tokens is None:
            return self
        return attrs.evolve(self, thinking=attrs.evolve(self.thinking, budget=tokens))


PLAIN = ReplyFormat()
