"""Opens and decodes one image. Its header is checked against the limits before any pixel is."""

import hashlib
import io
import struct
from contextlib import suppress
from typing import Any

import attrs
from PIL import GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from triolet.model.errors import one_line
from triolet.server.common.errors import RequestError
from triolet.server.common.threads import check_cancelled

MAX_BYTES, MAX_PIXELS, MAX_SIDE = 2**25, 2**26, 2**15
HALVED_ABOVE = 2**24  # pixels: no model reads so many, and each copy of them is large
MAX_READS = 2**17  # Pillow parses headers and chunks in Python, a few reads for each
MAX_SCANS = 100  # of a JPEG: each goes over every pixel, and usually there are ten at most


class _Jpeg(JpegImagePlugin.JpegImageFile):
    def getexif(self) -> Image.Exif:
        return Image.Exif()  # opening would parse every tag, to find the resolution


class _Gif(GifImagePlugin.GifImageFile):
    # With any other, opening would fill the second frame's background, whatever its size.
    disposal_method: Any = property(lambda _: 0, lambda *_: None)


# By a file's first bytes, whatever it is called. No other decoder ever sees a client's data.
_FORMATS: dict[bytes, Any] = {
    b"\x89PNG\r\n\x1a\n": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": _Jpeg,
    b"GIF8": _Gif,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}
_ORIENTATION, _LONG = 0x0112, 4  # EXIF's numbers for that tag, and for a value of 32 bits
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def bad_image(param: str, problem: str) -> RequestError:
    return RequestError(f"The image at {param} {problem}.", param, "invalid_image")


class _Reader(io.BytesIO):
    reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.reads += 1
        if self.reads > MAX_READS:
            raise ValueError("it has too many parts")
        if not self.reads % 64:
            check_cancelled()
        return super().read(size)


@attrs.frozen(eq=False)
class Picture:
    """An image whose pixels may not have been decoded yet."""

    param: str  # where the request has it
    digest: bytes
    size: tuple[int, int]  # as `decode` gives it
    content: bytes | Image.Image
    orientation: int = 1

    @classmethod
    def of(cls, given: bytes | Image.Image, param: str) -> "Picture":
        if isinstance(given, bytes) and len(given) > MAX_BYTES:
            raise bad_image(param, f"has more than {MAX_BYTES} bytes")
        try:
            image = _open(given) if isinstance(given, bytes) else given
            width, height = image.size
            if (
                width * height > MAX_PIXELS
                or not 0 < min(image.size) <= max(image.size) <= MAX_SIDE
            ):
                limits = f"{MAX_PIXELS} pixels, and 1 to {MAX_SIDE} on a side"
                raise bad_image(param, f"is {width} by {height}; the limit is {limits}")
            orientation = _orientation(image)
            if not isinstance(given, bytes):  # a copy, since its owner may go on to draw on it
                copy = _plain(image, orientation).copy()
                digest = hashlib.sha256(repr(copy.size).encode() + copy.tobytes()).digest()
                return cls(param, digest, copy.size, copy)
        except RequestError:
            raise
        except Exception as error:
            raise bad_image(param, f"cannot be read: {one_line(error)[:200]}") from None
        if width * height > HALVED_ABOVE:
            width, height = (width + 1) // 2, (height + 1) // 2
        size = (height, width) if orientation >= 5 else (width, height)
        return cls(param, hashlib.sha256(given).digest(), size, given, orientation)

    @property
    def stored_bytes(self) -> int:
        is_file = isinstance(self.content, bytes)
        return len(self.content) if is_file else 4 * self.size[0] * self.size[1]  # type: ignore[arg-type]

    def decode(self) -> Image.Image:
        """Upright and in RGB. Of an animation, the first frame."""
        if not isinstance(self.content, bytes):
            return self.content
        try:
            return _plain(_open(self.content), self.orientation)
        except Exception as error:
            raise bad_image(self.param, f"is damaged: {one_line(error)[:200]}") from None


def _open(data: bytes) -> Image.Image:
    kind = next((kind for start, kind in _FORMATS.items() if data.startswith(start)), None)
    if kind is None or (data.startswith(b"RIFF") and data[8:12] != b"WEBP"):
        raise ValueError("it is not a PNG, JPEG, WebP or GIF")
    image: Image.Image = kind(_Reader(data))
    # One that is not progressive can repeat its scans too. With the first byte of its length, a
    # scan's marker is rare in other data, such as the video that a phone appends.
    if kind is _Jpeg and data.count(b"\xff\xda\x00") > MAX_SCANS:
        raise ValueError(f"it has more than {MAX_SCANS} scans")
    return image


def _orientation(image: Image.Image) -> int:
    """Reads that one tag. Pillow would copy every tag's data, or warn of each that is too large."""
    exif = image.info.get("exif")
    exif = exif.removeprefix(b"Exif\0\0") if isinstance(exif, bytes) else b""
    order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):  # viewers, too, show a picture whose EXIF is damaged
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}2H", exif, at)
            if tag == _ORIENTATION:
                (found,) = struct.unpack_from(order + ("I" if kind == _LONG else "H"), exif, at + 8)
                return int(found) if found in _UPRIGHT else 1
    return 1


def _plain(image: Image.Image, orientation: int) -> Image.Image:
    image.load()
    if image.mode.startswith("I"):  # `convert` would clip 16 bits, and leave nearly all white
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        colours = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(colours, mask=colours)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if image.width * image.height > HALVED_ABOVE:
        image = image.reduce(2)
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image
