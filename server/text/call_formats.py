"""How a model writes its reply: tool calls, reasoning, and any markers around its text."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import attrs

from triolet.server.text.formats.arguments import Arguments, JsonArguments
from triolet.server.text.formats.patterns import MARKER, NAME, fill


@attrs.frozen(kw_only=True)
class CallFormat:
    """Calls are `before`, then each one's `head`, arguments and `tail`, with `between` between
    them, and then `after`. These are patterns (formats/patterns.py)."""

    before: str = ""
    head: str = NAME
    other_heads: tuple[str, ...] = ()  # what the model may write in its place
    arguments: Arguments = attrs.Factory(JsonArguments)
    tail: str = ""
    between: str | None = None  # None: a reply has one call
    after: str = ""
    keys: tuple[str, str] | None = None  # of the name and the arguments, if a call is one object
    end_token: str = ""  # ends a reply that calls, whatever the checkpoint lists

    @property
    def bare(self) -> bool:
        """Nothing marks a call but its being an object that names a tool."""
        return self.keys is not None and not self.before.strip()

    @cached_property
    def opener(self) -> str:
        """What shows that calls begin in the middle of text. Without one, they cannot."""
        before = self.before.strip()
        if marker := MARKER.match(before):
            return marker[0]
        first = before.split(maxsplit=1)[0] if before else ""
        return first if first.startswith("<") or "\n" in before else ""

    @property
    def texts(self) -> tuple[str, ...]:
        frame = self.before, self.head, self.tail, self.between or "", self.after
        return *frame, *self.other_heads, *self.arguments.texts

    def render(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        written = (
            f"{fill(self.head, name)}{self.arguments.render(arguments)}{fill(self.tail)}"
            for name, arguments in calls
        )
        between = self.after + self.before if self.between is None else self.between
        return f"{fill(self.before)}{fill(between).join(written)}{fill(self.after)}"

    def __str__(self) -> str:
        return f"{self.arguments.name} arguments, as {self.render([('f', {'key': 'value'})])!r}"


@attrs.frozen
class Thinking:
    opener: str
    closer: str
    begun: bool = False  # the prompt ends inside the block; otherwise the model may open it
    budget: int | None = None  # of tokens
    closing: tuple[int, ...] = ()  # the closer's tokens


@attrs.frozen
class Wrapping:
    """Markers around a reply's text, which are no part of it."""

    openers: tuple[str, ...]
    closer: str = ""
    resumer: str = ""  # may follow the closer
    begun: bool = False


def object_format(
    before: str, between: str | None, after: str, arguments_key: str = "arguments"
) -> CallFormat:
    return CallFormat(
        before=before,
        head=f'{{"name": "{NAME}", "{arguments_key}": ',
        tail="}",
        between=between,
        after=after,
        keys=("name", arguments_key),
    )


HERMES = object_format("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a bare call
