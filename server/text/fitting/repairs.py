"""Ways to rewrite a conversation. Each mends one pattern, and changes nothing where it is absent.

A repair rewrites a turn only by what stands next to it, so a conversation that grows keeps its
beginning, and with it its place in the prefix cache.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby, takewhile
from typing import Any

Turn = dict[str, Any]
Repair = Callable[[list[Turn]], Iterator[Turn]]

# Put between two turns that a template does not allow side by side.
GREETING: Turn = {"role": "user", "content": "Hello."}
GO_ON: Turn = {"role": "user", "content": "Continue."}
ACKNOWLEDGEMENT: Turn = {"role": "assistant", "content": "OK."}

_NOTHING: Turn = {"role": None}


def _with_previous(turns: list[Turn]) -> Iterator[tuple[Turn, Turn]]:
    return zip([_NOTHING, *turns], turns, strict=False)


def _leading_systems(turns: list[Turn]) -> list[Turn]:
    return list(takewhile(lambda turn: turn["role"] == "system", turns))


def _joined(turns: list[Turn], key: str = "content") -> str:
    return "\n\n".join(turn[key] for turn in turns if turn.get(key))


def _each_call(turns: list[Turn], change: Callable[[Turn], Turn]) -> Iterator[Turn]:
    for turn in turns:
        calls = turn.get("tool_calls")
        yield turn | {"tool_calls": list(map(change, calls))} if calls else turn


def _with_arguments(call: Turn, arguments: Any) -> Turn:
    return call | {"function": call["function"] | {"arguments": arguments}}


def drop_empty_replies(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        is_empty = not (turn["content"].strip() or turn.get("tool_calls"))
        if not (turn["role"] == "assistant" and is_empty and turn is not turns[-1]):
            yield turn


def quote_stray_results(turns: list[Turn]) -> Iterator[Turn]:
    """A client that shortens its history may cut off a result's call."""
    follows_call = False
    for turn in turns:
        if turn["role"] != "tool":
            follows_call = bool(turn.get("tool_calls"))
        elif not follows_call:
            turn = {"role": "user", "content": f"A tool's result:\n{turn['content']}"}
        yield turn


def wrap_odd_arguments(turns: list[Turn]) -> Iterator[Turn]:
    """Those that are no JSON object, such as the arguments of a call that was cut short."""

    def wrap(call: Turn) -> Turn:
        given = call["function"]["arguments"]
        return call if isinstance(given, Mapping) else _with_arguments(call, {"arguments": given})

    return _each_call(turns, wrap)


def give_ids(turns: list[Turn]) -> Iterator[Turn]:
    """A result that names no call answers the first that has had none."""
    unanswered: dict[str, None] = {}
    for index, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            calls = [{"id": f"call_{index}_{at}"} | call for at, call in enumerate(calls)]
            turn, unanswered = turn | {"tool_calls": calls}, {c["id"]: None for c in calls}
        elif turn["role"] == "tool":
            turn = {"tool_call_id": next(iter(unanswered), f"call_{index}")} | turn
            unanswered.pop(turn["tool_call_id"], None)
        yield turn


def shorten_ids(turns: list[Turn]) -> Iterator[Turn]:
    """To the nine letters and digits that Mistral's templates want."""

    def short(given: str) -> str:
        if re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    for turn in _each_call(list(give_ids(turns)), lambda call: call | {"id": short(call["id"])}):
        is_result = turn["role"] == "tool"
        yield turn | {"tool_call_id": short(turn["tool_call_id"])} if is_result else turn


def name_results(turns: list[Turn]) -> Iterator[Turn]:
    names: dict[str, str] = {}
    for turn, identified in zip(turns, give_ids(turns), strict=True):
        names |= {call["id"]: call["function"]["name"] for call in identified.get("tool_calls", ())}
        is_result = turn["role"] == "tool"
        yield {"name": names.get(identified["tool_call_id"], "tool")} | turn if is_result else turn


def merge_leading_systems(turns: list[Turn]) -> Iterator[Turn]:
    if systems := _leading_systems(turns):
        yield systems[0] | {"content": _joined(systems)}
    yield from turns[len(systems) :]


def late_systems_as_user(turns: list[Turn]) -> Iterator[Turn]:
    leading = len(_leading_systems(turns))
    for index, turn in enumerate(turns):
        yield turn | {"role": "user"} if index >= leading and turn["role"] == "system" else turn


def systems_after_replies_as_user(turns: list[Turn]) -> Iterator[Turn]:
    follows_reply = False
    for turn in turns:
        if turn["role"] != "system":
            follows_reply = turn["role"] != "user"
        yield turn | {"role": "user"} if follows_reply and turn["role"] == "system" else turn


def _system_into(turns: list[Turn], place: Callable[..., int]) -> Iterator[Turn]:
    systems = _leading_systems(turns)
    rest = turns[len(systems) :]
    if systems:
        index = place((at for at, turn in enumerate(rest) if turn["role"] == "user"), default=-1)
        if index < 0:
            rest.insert(0, {"role": "user", "content": _joined(systems)})
        else:
            rest[index] = rest[index] | {"content": _joined([*systems, rest[index]])}
    return iter(rest)


def system_into_first_user(turns: list[Turn]) -> Iterator[Turn]:
    return _system_into(turns, min)


def system_into_last_user(turns: list[Turn]) -> Iterator[Turn]:
    """Where Mistral Nemo's template puts it itself, but only if that turn is the very last."""
    return iter(turns) if turns[-1]["role"] == "user" else _system_into(turns, max)


def merge_users(turns: list[Turn]) -> Iterator[Turn]:
    for role, group in groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        yield from [run[0] | {"content": _joined(run)}] if role == "user" else run


def merge_replies(turns: list[Turn]) -> Iterator[Turn]:
    for role, group in groupby(turns, lambda turn: turn["role"]):
        if len(run := list(group)) == 1 or role != "assistant":
            yield from run
            continue
        keys = "reasoning", "reasoning_content"
        merged = {key: text for key in keys if (text := _joined(run, key))}
        calls = [call for turn in run for call in turn.get("tool_calls", ())]
        merged |= {"role": role, "content": _joined(run)}
        yield merged | {"tool_calls": calls} if calls else merged


def _results_in_order(turns: list[Turn]) -> Iterator[Turn]:
    places: dict[str | None, int] = {}
    for is_result, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        run = list(group)
        if not is_result:
            places = {call.get("id"): at for at, call in enumerate(run[-1].get("tool_calls", ()))}
        elif all(turn.get("tool_call_id") in places for turn in run):
            run.sort(key=lambda turn: places[turn.get("tool_call_id")])
        yield from run


def one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Each call comes just before its result."""
    waiting: dict[int, Turn] = {}
    places: dict[str, int] = {}

    def turn_of(place: int) -> Turn:
        return {"role": "assistant", "content": "", "tool_calls": [waiting.pop(place)]}

    turns = list(_results_in_order(turns))
    for turn, identified in zip(turns, give_ids(turns), strict=True):
        if turn["role"] != "tool":
            yield from map(turn_of, list(waiting))
        elif (place := places.get(identified["tool_call_id"], -1)) in waiting:
            yield turn_of(place)
        if len(calls := turn.get("tool_calls", ())) > 1:
            places = {call["id"]: at for at, call in enumerate(identified["tool_calls"])}
            waiting, turn = dict(enumerate(calls[1:], 1)), turn | {"tool_calls": calls[:1]}
        yield turn
    yield from map(turn_of, list(waiting))


def text_before_calls(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        if turn.get("tool_calls") and turn["content"].strip():
            yield {"role": "assistant", "content": turn["content"]}
            turn = turn | {"content": ""}
        yield turn


def earlier_text_before_calls(turns: list[Turn]) -> Iterator[Turn]:
    """gpt-oss's template keeps such text only until a reply that has no call."""
    replies = (
        at for at, t in enumerate(turns) if t["role"] == "assistant" and "tool_calls" not in t
    )
    end = max(replies, default=0)
    yield from text_before_calls(turns[:end])
    yield from turns[end:]


def prompt_between_replies(turns: list[Turn]) -> Iterator[Turn]:
    for place, (previous, turn) in enumerate(_with_previous(turns)):
        if previous["role"] == turn["role"] == "assistant" and not previous.get("tool_calls"):
            # Mistral's templates list the tools at every turn that equals the user's last.
            yield GO_ON | {"place": place}
        yield turn


def acknowledge_results(turns: list[Turn]) -> Iterator[Turn]:
    for previous, turn in _with_previous(turns):
        if turn["role"] == "user" and previous["role"] == "tool":
            yield ACKNOWLEDGEMENT
        yield turn


def acknowledge_unanswered_calls(turns: list[Turn]) -> Iterator[Turn]:
    for previous, turn in _with_previous(turns):
        if turn["role"] == "user" and previous.get("tool_calls"):
            yield ACKNOWLEDGEMENT
        yield turn


def greet_first(turns: list[Turn]) -> Iterator[Turn]:
    yield from (systems := _leading_systems(turns))
    if (rest := turns[len(systems) :]) and rest[0]["role"] != "user":
        yield GREETING
    yield from rest


def greet_if_silent(turns: list[Turn]) -> Iterator[Turn]:
    yield from (systems := _leading_systems(turns))
    if not any(turn["role"] == "user" for turn in turns):
        yield GREETING
    yield from turns[len(systems) :]


def give_reasoning(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        yield {"reasoning_content": ""} | turn if turn["role"] == "assistant" else turn


def arguments_as_text(turns: list[Turn]) -> Iterator[Turn]:
    def write(call: Turn) -> Turn:
        if isinstance(given := call["function"]["arguments"], str):
            return call
        return _with_arguments(call, json.dumps(given, ensure_ascii=False, default=dict))

    return _each_call(turns, write)


def content_as_parts(turns: list[Turn]) -> Iterator[Turn]:
    """As the templates of vision models have it."""
    for turn in turns:
        yield turn | {"content": [{"type": "text", "text": turn["content"]}]}


IN_ORDER: tuple[Repair, ...] = (
    *(drop_empty_replies, quote_stray_results, wrap_odd_arguments),
    *(give_ids, shorten_ids, name_results),
    *(merge_leading_systems, late_systems_as_user, systems_after_replies_as_user),
    *(merge_users, merge_replies),
    *(one_call_a_turn, text_before_calls, earlier_text_before_calls, prompt_between_replies),
    *(acknowledge_results, acknowledge_unanswered_calls, greet_first, greet_if_silent),
    *(system_into_first_user, system_into_last_user),
    *(give_reasoning, arguments_as_text, content_as_parts),
)
