"""Decodes a request's images as it is admitted, within a bound on all requests' pixels."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import attrs
import trio

from triolet.server.common.errors import invalid
from triolet.server.engine.request import Request
from triolet.server.text.images.placing import MAX_REQUEST_BYTES, Tiled

if TYPE_CHECKING:
    from triolet.model.networks.vision.tiling import Pixels, Tiler

MAX_HELD_BYTES = 2**30  # by the requests that are admitted; those that would add more wait
KEPT_BYTES = 2**27  # of the latest images, since a conversation sends its own with every turn


class PixelStore:
    """A sequence can be preempted until its end, so it holds its pixels until then."""

    def __init__(self, tiler: "Tiler", off_loop: Callable[..., Awaitable[list["Pixels"]]]) -> None:
        self.held = 0
        self._tiler, self._off_loop = tiler, off_loop
        self._line, self._released = trio.StrictFIFOLock(), trio.lowlevel.ParkingLot()
        self._kept: OrderedDict[bytes, list[Pixels]] = OrderedDict()  # the least lately used first
        self._kept_bytes = 0

    async def load(self, request: Request, holding: ExitStack) -> Request:
        """The request with its tiles' pixels. They count until `holding` is closed."""
        salt = request.sampling.cache_salt or ""
        images = {image.digests(salt)[0]: image for image in request.images}
        size = self._bytes_of(list(images.values())) + request.image_bytes
        if size > MAX_REQUEST_BYTES:
            raise invalid("messages", f"has images that take more than {MAX_REQUEST_BYTES} bytes")
        async with self._line:
            while self.held + size > MAX_HELD_BYTES:
                await self._released.park()
            self.held += size
            holding.callback(self._release, size)
        pixels: dict[bytes, Pixels] = {}
        for key, image in images.items():
            tiles = self._kept.get(key) or await self._off_loop(
                partial(self._cut, image), large=True
            )
            self._keep(key, tiles)
            pixels.update(zip(image.digests(salt), tiles, strict=True))
        loaded = {}
        for job in {id(job): job for job in request.jobs}.values():  # choices share theirs
            filled = tuple(tile._replace(pixels=pixels[tile.digest]) for tile in job.tiles)
            loaded[id(job)] = attrs.evolve(job, tiles=filled)
        return attrs.evolve(request, jobs=tuple(loaded[id(job)] for job in request.jobs))

    def _bytes_of(self, images: Sequence[Tiled]) -> int:
        patches = sum(down * across for image in images for down, across in image.tiling.grids)
        return patches * 3 * self._tiler.arch.patch_size**2

    def _cut(self, image: Tiled) -> list["Pixels"]:
        tiles = self._tiler.cut(image.picture.decode())
        # The kernels trust these counts, and would read outside their arrays.
        if list(map(len, tiles)) != [down * across for down, across in image.tiling.grids]:
            raise invalid(image.picture.param, "was cut into other tiles than its size implies")
        return tiles

    def _keep(self, key: bytes, tiles: list["Pixels"]) -> None:
        if self._kept.pop(key, None) is None:
            self._kept_bytes += sum(tile.nbytes for tile in tiles)
        self._kept[key] = tiles
        while self._kept_bytes > KEPT_BYTES:
            self._kept_bytes -= sum(tile.nbytes for tile in self._kept.popitem(last=False)[1])

    def _release(self, size: int) -> None:
        self.held -= size
        self._released.unpark_all()
