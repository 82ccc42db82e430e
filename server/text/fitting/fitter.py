"""Finds out once which repairs a template needs, and renders conversations with them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from triolet.server.common.threads import check_cancelled
from triolet.server.text.fitting import repairs, tool_schemas
from triolet.server.text.fitting.repairs import Repair, Turn
from triolet.server.text.fitting.trials import (
    DESCRIPTION,
    TERSE_PARAMETER,
    TERSE_TOOL,
    TOOL,
    TRIALS,
    Trial,
)

GREETING = Trial("user", ())
Tools = Sequence[Mapping[str, Any]]


class Fitter:
    """A chat template that takes any order of turns. One that needs no repair gets none."""

    def __init__(self, apply_chat_template: Callable[..., Any]) -> None:
        self._apply = apply_chat_template
        self._no_tools: list[Any] | None = None
        if not self._try(GREETING, set(), []):
            self._no_tools = []  # a template that is only for tools loops over them unasked
            if not self._try(GREETING, set(), []):
                self._no_tools = None
        # By whether there are tools: many templates then take another path.
        self._repairs = {bool(tools): self._choose(tools) for tools in ([], [TOOL])}
        terse, explicit = (
            TERSE_PARAMETER in self._try(GREETING, self._repairs[True], [tool])
            for tool in (TERSE_TOOL, tool_schemas.explicit(TERSE_TOOL))
        )
        self._needs_explicit = explicit and not terse

    def render(
        self,
        turns: list[Turn],
        tools: Tools = (),
        last: Callable[[Turn], Turn] | None = None,
        /,
        **keywords: Any,
    ) -> str:
        """`turns` are normalised, and `last` changes each after the repairs. Raises what the
        template does, if it still refuses them."""
        turns = _repaired(turns, self._repairs[bool(tools)])
        turns = turns if last is None else list(map(last, turns))
        if self._needs_explicit:
            tools = list(map(tool_schemas.explicit, tools))
        for plainer in (None, tool_schemas.completed) if tools else ():
            with suppress(Exception):
                given = tools if plainer is None else list(map(plainer, tools))
                return self._render(turns, given, **keywords)
        return self._render(turns, list(map(tool_schemas.flattened, tools)), **keywords)

    def _render(self, turns: list[Turn], tools: Tools, /, **keywords: Any) -> str:
        return str(
            self._apply(turns, tools=list(tools) or self._no_tools, tokenize=False, **keywords)
        )

    def _choose(self, tools: Tools) -> set[Repair]:
        chosen: set[Repair] = set()
        lists_tools = DESCRIPTION in self._try(GREETING, chosen, tools)
        for trial in TRIALS:
            for remedy in ((), *trial.remedies):
                text = self._try(trial, chosen.union(remedy), tools)
                if text and (DESCRIPTION in text or not lists_tools):
                    chosen.update(remedy)
                    break
        return chosen

    def _try(self, trial: Trial, chosen: set[Repair], tools: Tools) -> str:
        """The prompt, or nothing if a piece of the conversation is missing from it."""
        turns, pieces = trial.conversation()
        try:
            text = self._render(_repaired(turns, chosen), tools, add_generation_prompt=True)
        except Exception:
            return ""
        return text if all(piece in text for piece in pieces) else ""


def _repaired(turns: list[Turn], chosen: Collection[Repair]) -> list[Turn]:
    for repair in repairs.IN_ORDER:
        if repair in chosen:
            check_cancelled()
            turns = list(repair(turns))
    return turns
