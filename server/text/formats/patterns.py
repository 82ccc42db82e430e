"""The fixed text around a call's parts. Holes stand for what varies, and spaces may vary too."""

import re
from functools import cache
from itertools import takewhile

NAME, KEY, ANY = "\ue000", "\ue001", "\ue002"  # ANY is a word that says nothing, such as an id
HOLES = (NAME, KEY, ANY)
SPACE = " \t\r\n"

MARKER = re.compile(rf"<[^<>\n{NAME}-{ANY}]{{1,40}}>|\[/?[A-Z][A-Z_ ]{{2,30}}\]")
_ATOM = re.compile(rf"{MARKER.pattern}|\w+|\s+|.")


def split(text: str) -> list[str]:
    """Into markers, words, runs of space, holes and single signs."""
    return _ATOM.findall(text)


def shared_start(*texts: str) -> str:
    """It ends between two atoms."""
    columns = zip(*map(split, texts), strict=False)
    return "".join(each[0] for each in takewhile(lambda each: len(set(each)) == 1, columns))


@cache
def atoms(pattern: str) -> tuple[str, ...]:
    """Those that a reply must have."""
    return tuple(atom for atom in split(pattern) if not atom.isspace())


def fill(pattern: str, name: str = "", key: str = "") -> str:
    return pattern.translate({ord(NAME): name, ord(KEY): key, ord(ANY): "0"})
