"""The conversations that a template is tried on, each with the repairs that may help."""

from collections.abc import Iterator
from itertools import count

import attrs

from triolet.server.text.fitting import repairs as r
from triolet.server.text.fitting.repairs import Repair, Turn

DESCRIPTION = "what the probe does"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}}
TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": DESCRIPTION, "parameters": _PARAMETERS},
}
TERSE_PARAMETER = "terse_parameter"
TERSE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "parameters": {"properties": {TERSE_PARAMETER: True}}},
}


@attrs.frozen
class Trial:
    """`turns` are words: a role; or `call`, `calls`, `text+call` or `cut-call`; or `empty`."""

    turns: str
    remedies: tuple[tuple[Repair, ...], ...]  # the first that loses nothing is chosen
    has_ids: bool = True

    def conversation(self) -> tuple[list[Turn], list[str]]:
        """The messages, and the pieces of them that a prompt must hold."""
        pieces: list[str] = []
        call_ids, result_ids = (map("call_number_{}".format, count()) for _ in range(2))

        def piece() -> str:
            pieces.append(f"piece{len(pieces)}x")
            return pieces[-1]

        def call(is_cut: bool = False) -> Turn:
            function = {"name": "probe", "arguments": piece() if is_cut else {"key": piece()}}
            return {"type": "function", "function": function} | named("id", call_ids)

        def named(key: str, ids: Iterator[str]) -> Turn:
            return {key: next(ids)} if self.has_ids else {}

        def turn(word: str) -> Turn:
            if word == "tool":
                return {"role": word, "content": piece()} | named("tool_call_id", result_ids)
            if word == "empty":
                return {"role": "assistant", "content": ""}
            if "call" not in word:
                return {"role": word, "content": piece()}
            calls = [call(word == "cut-call") for _ in range(1 + (word == "calls"))]
            return {
                "role": "assistant",
                "content": piece() if "+" in word else "",
                "tool_calls": calls,
            }

        return list(map(turn, self.turns.split())), pieces


def _trial(turns: str, *remedies: Repair | tuple[Repair, ...], has_ids: bool = True) -> Trial:
    each = tuple(remedy if isinstance(remedy, tuple) else (remedy,) for remedy in remedies)
    return Trial(turns, each, has_ids)


_SPLIT_TEXT = r.text_before_calls, (r.text_before_calls, r.prompt_between_replies)

# A trial may need the repairs that those before it have chosen.
TRIALS = (
    _trial("user assistant user", r.content_as_parts, r.give_reasoning),
    _trial("system user assistant user", r.system_into_first_user),
    _trial("user user assistant user", r.merge_users),
    _trial("user assistant assistant user", r.merge_replies),
    _trial("system system user", r.merge_leading_systems),
    _trial("system user system assistant user", r.late_systems_as_user),
    _trial("system user assistant system user", r.systems_after_replies_as_user),
    _trial("system assistant user", r.greet_first),
    _trial("system", r.greet_if_silent),
    _trial("user empty user", r.drop_empty_replies),
    _trial("user call tool assistant user", r.shorten_ids, r.name_results, r.arguments_as_text),
    _trial("system user call tool", r.system_into_last_user, r.system_into_first_user),
    _trial("user call tool", r.give_ids, r.name_results, has_ids=False),
    _trial("user calls tool tool assistant user", r.one_call_a_turn),
    _trial("user text+call tool", *_SPLIT_TEXT),
    _trial("user call tool text+call tool", *_SPLIT_TEXT),
    _trial("user text+call tool assistant user", r.earlier_text_before_calls, *_SPLIT_TEXT),
    _trial("user call tool user", r.acknowledge_results),
    _trial("user call user", r.acknowledge_unanswered_calls),
    _trial("user cut-call tool", r.wrap_odd_arguments),
    _trial("user assistant tool assistant user", r.quote_stray_results),
    _trial("system tool assistant user", r.quote_stray_results),
)
