"""Takes a custom tool's input out of the JSON arguments that the model writes for it."""

import json
import re

from triolet.server.api.dialects.responses_tools import INPUT

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
_LONGEST_OPENING = 256
_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_UNIT = re.compile(
    rf"(?P<whole>(?:[^\"\\]+|\\[\"\\/bfnrt]|{_HIGH}{_LOW}|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{{4}})++)"
    rf"|(?P<unfinished>(?:{_HIGH})?(?:\\(?:u[0-9a-fA-F]{{0,3}})?)?\Z)"
    r"|(?P<end>\")|\\"
)
_decode = json.JSONDecoder(strict=False).decode


class CustomInput:
    """`feed` the arguments in any pieces, and then `finish`. Each gives the text that is new."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._seen = 0
        self._opened = self._closed = False

    def feed(self, piece: str) -> str:
        if self._closed:
            return ""
        self._held.append(piece)
        if not self._opened and self._seen >= _LONGEST_OPENING:
            return ""
        self._seen += len(piece)
        text, start = "".join(self._held), 0
        if not self._opened:
            if (opening := _OPENING.match(text, 0, _LONGEST_OPENING)) is None:
                return ""
            self._opened, start = True, opening.end()
        self._held, decoded = [], []
        for unit in _UNIT.finditer(text, start):
            if unit.lastgroup == "end":
                self._closed = True
                break
            if unit.lastgroup == "unfinished":
                self._held.append(unit[0])
            else:  # a backslash that starts no escape stands for itself
                decoded.append(_decode(f'"{unit[0]}"') if unit.lastgroup else unit[0])
        return "".join(decoded)

    def finish(self) -> str:
        """Arguments of another shape give their one string, or else go to the tool as they are."""
        text, self._held = "".join(self._held), []
        if self._opened:
            return ""  # at most half an escape, in a reply that was cut short
        try:
            value = _decode(text)
        except (ValueError, RecursionError):
            return text
        if isinstance(value, dict):
            value = next(iter(value.values())) if len(value) == 1 else value.get(INPUT)
        return value if isinstance(value, str) else text


def custom_input(arguments: str) -> str:
    reader = CustomInput()
    return reader.feed(arguments) + reader.finish()
