"""Carries a chat's images through its template, and finds their rows in the prompt.

An image travels as a secret word in its message's text, so whatever merges or reorders turns keeps
it in its place. The template gets the text as parts again.
"""

import hashlib
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import attrs

from triolet.model.networks.vision.tiling import Spell, Tiler, Tiling
from triolet.scheduler.batch import Tile
from triolet.server.common.errors import RequestError, invalid
from triolet.server.common.threads import check_cancelled
from triolet.server.text.images.pictures import Picture, bad_image
from triolet.server.text.images.sources import NeedsFetching, source_of

MAX_IMAGES = 500
MAX_REQUEST_BYTES = 2**28  # of its files and resized pixels

Turn = dict[str, Any]


class Tiled(NamedTuple):
    picture: Picture
    tiling: Tiling

    def digests(self, salt: str) -> list[bytes]:
        """Of its tiles."""
        own = self.picture.digest + salt.encode()
        count = len(self.tiling.grids)
        return [hashlib.sha256(index.to_bytes(4) + own).digest() for index in range(count)]


@attrs.frozen
class ImageFormat:
    """How one model's prompts hold images."""

    tiler: Tiler
    spell: Spell
    hosts: Collection[str]  # that may be fetched from
    takes_parts: bool = False  # its template writes a user's image itself

    def fitted(self, render: Callable[..., str]) -> "ImageFormat":
        """With what trying the template has shown."""
        parts = [{"type": "image"}, {"type": "text", "text": "probe"}]
        try:
            text = render(
                [{"role": "user", "content": ""}], (), lambda turn: turn | {"content": parts}
            )
        except Exception:
            return self
        is_written = text.count(self.tiler.placeholder(self.spell)) == 1 and "probe" in text
        return attrs.evolve(self, takes_parts=is_written)

    def tiles(self, images: Sequence[Tiled], tokens: Sequence[int], salt: str) -> tuple[Tile, ...]:
        """Without their pixels."""
        arch, tiles, shift = self.tiler.arch, [], 0
        runs = _runs_of(arch.image_token, tokens)
        for image in images:
            for grid, digest in zip(image.tiling.grids, image.digests(salt), strict=True):
                start, length = next(runs, (0, 0))
                if length != grid[0] * grid[1] // arch.group or start + length == len(tokens):
                    raise invalid("messages", "must not spell the token that stands for an image")
                shift += (length - max(grid) // arch.merge) * bool(arch.rotary_sections)
                tiles.append(Tile(start, length, grid, digest, shift))
        if next(runs, None):
            raise invalid("messages", "must not spell the token that stands for an image")
        return tuple(tiles)


def _runs_of(token: int, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
    start = 0
    for is_it, run in groupby(tokens, token.__eq__):
        length = len(list(run))
        if is_it:
            yield start, length
        start += length


class ChatImages:
    """One chat's images."""

    def __init__(self, format: ImageFormat) -> None:
        self.placed: list[Tiled] = []  # in the prompt's order, once it has been expanded
        self._format, self._secret = format, f"x{secrets.token_hex(16)}x"
        # The ending says whether the template was given a part for it.
        self._marks = re.compile(f"{self._secret}([0-9]+)([xy])")
        self._given: list[Tiled | None] = []
        self._unfetched: dict[str, str] = {}
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._given)

    def add(self, part: Mapping[str, Any], param: str) -> str:
        """Returns the word that stands for it. A dialect's `param` in the part names it better."""
        check_cancelled()
        param = named[:100] if isinstance(named := part.get("param"), str) else param
        if len(self._given) >= MAX_IMAGES:
            raise bad_image(param, f"is one more than the {MAX_IMAGES} that a request may have")
        if isinstance(source := source_of(part, param, self._format.hosts), str):
            self._unfetched.setdefault(source, param)
            self._given.append(None)
        else:
            picture = Picture.of(source, param)
            self._bytes += picture.stored_bytes  # a short URL or path can be given many times
            if self._bytes > MAX_REQUEST_BYTES:
                raise bad_image(param, f"takes a request's images past {MAX_REQUEST_BYTES} bytes")
            try:
                tiling = self._format.tiler.plan(*picture.size, self._format.spell)
            except ValueError as error:
                raise bad_image(param, f"does not suit this model: {error}") from None
            self._given.append(Tiled(picture, tiling))
        return f"{self._secret}{len(self._given) - 1}x"

    def count_tokens(self) -> int:
        """Raises `NeedsFetching` if the count depends on images that have yet to come."""
        if self._unfetched:
            raise NeedsFetching(self._unfetched)
        grids = (grid for image in self._given if image for grid in image.tiling.grids)
        return sum(down * across for down, across in grids) // self._format.tiler.arch.group

    def as_parts(self, turn: Turn) -> Turn:
        """Many templates refuse or drop an image in any turn but a user's."""
        content = turn["content"]
        text = content if isinstance(content, str) else content[0]["text"]
        if turn["role"] != "user" or not self._format.takes_parts or self._secret not in text:
            return turn
        parts: list[dict[str, str]] = []
        pieces = self._marks.split(text)
        for at in range(0, len(pieces), 3):
            parts += [{"type": "text", "text": pieces[at]}] * bool(pieces[at])
            if at + 1 < len(pieces):
                mark = f"{self._secret}{pieces[at + 1]}y"
                parts += [{"type": "image"}, {"type": "text", "text": mark}]
        return turn | {"content": parts}

    def expand(self, rendered: str) -> str:
        """Puts each image's tokens in its place."""
        tiler, spell = self._format.tiler, self._format.spell
        pieces, done = self._marks.split(rendered), []
        for before, index, ending in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            image = self._given[int(index)]
            assert image is not None
            written = before + tiler.spelling(spell) * (ending == "x")
            head, found, tail = written.rpartition(tiler.placeholder(spell))
            if not found:
                raise RequestError("The chat template left out an image.", image.picture.param)
            done += [head, image.tiling.text, tail]
            self.placed.append(image)
        if lost := {*map(id, self._given)} - {*map(id, self.placed)}:
            first = next(image for image in self._given if image and id(image) in lost)
            raise bad_image(first.picture.param, "is in a turn that the chat template leaves out")
        return "".join([*done, pieces[-1]])
