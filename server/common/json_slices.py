"""Parses JSON as `json.loads` does, but in short calls, between which other threads can run.

Strings and scalars are still read by the standard library's scanner.
"""

import json
import re
from json.decoder import scanstring  # type: ignore[attr-defined]
from typing import Any

from triolet.server.common.long_strings import join
from triolet.server.common.threads import check_cancelled

FIRST_WINDOW, LARGEST_WINDOW = 256, 2**18  # characters of a string that one call reads

_LONGEST_ESCAPE = len(r"\ud83d\ude42")
_SPACE = re.compile(r"[ \t\n\r]{0,65536}")
# Ids or short, plain strings, each with its comma. It matches only what is valid.
_RUN = re.compile(
    r'(?:[ \t\n\r]{0,64}+(?:0|-?[1-9][0-9]{0,17}+|"[^"\\\x00-\x1f]{0,64}+"),){2,1024}+'
)
_scalar = json.JSONDecoder().raw_decode


def parse_in_slices(text: str) -> Any:
    """The caller has limited its depth."""
    value, at = _value(text, _skip(text, 0))
    if (at := _skip(text, at)) != len(text):
        raise json.JSONDecodeError("Extra data", text, at)
    return value


def _value(text: str, at: int) -> tuple[Any, int]:
    check_cancelled()
    if (opener := text[at : at + 1]) == '"':
        return _string(text, at + 1)
    if opener not in ("[", "{"):
        return _scalar(text, at)
    container: Any = [] if opener == "[" else {}
    closer, at = "]" if opener == "[" else "}", _skip(text, at + 1)
    while container or not text.startswith(closer, at):
        if opener == "[":
            while run := _RUN.match(text, at):  # one by one, 2M of them would take seconds
                check_cancelled()
                container += json.loads(f"[{run[0][:-1]}]")
                at = _skip(text, run.end())
            value, at = _value(text, at)
            container.append(value)
        else:
            key, at = _string(text, _expect('"', text, at))
            container[key], at = _value(text, _skip(text, _expect(":", text, _skip(text, at))))
        if text.startswith(closer, at := _skip(text, at)):
            break
        at = _skip(text, _expect(",", text, at))
    return container, at + 1


def _string(text: str, at: int) -> tuple[str, int]:
    """From after the opening quote. Each window is closed with a quote of our own."""
    pieces, size = [], FIRST_WINDOW
    while at + size < len(text) and (scanned := _window(text[at : at + size])):
        piece, length, is_last = scanned
        pieces.append(piece)
        if is_last:
            return join(pieces), at + length
        check_cancelled()
        at, size = at + length, min(2 * size, LARGEST_WINDOW)
    piece, end = scanstring(text, at)  # the end of the text, or an error, which this raises
    return join([*pieces, piece]), end


def _window(window: str) -> tuple[str, int, bool] | None:
    """What it holds, how much of it was read, and whether the string ended there."""
    for cut in range(len(window), len(window) - 2 * _LONGEST_ESCAPE, -1):  # never in an escape
        try:
            piece, end = scanstring(window[:cut] + '"', 0)
        except ValueError:
            continue
        if end <= cut:
            return piece, end, True
        # The low half of a pair may follow, unless the window shows that something else does.
        following = window[cut : cut + 4].lower()
        may_pair = len(following) < 4 or following in (r"\udc", r"\udd", r"\ude", r"\udf")
        if not (may_pair and "\ud800" <= piece[-1] <= "\udbff"):
            return piece, cut, False
    return None


def _skip(text: str, at: int) -> int:
    while text[at : at + 1] in (" ", "\t", "\n", "\r"):
        at = _SPACE.match(text, at).end()  # type: ignore[union-attr]
    return at


def _expect(mark: str, text: str, at: int) -> int:
    if not text.startswith(mark, at):
        raise json.JSONDecodeError(f"Expecting {mark!r}", text, at)
    return at + 1
