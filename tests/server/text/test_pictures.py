"""Pictures as people have them, and files that are none."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.images import picture, saved
from triolet import RequestError
from triolet.server.text.images import pictures
from triolet.server.text.images.pictures import Picture
from triolet.server.text.images.sources import is_allowed, source_of

ORIGINAL = picture(0)
GREY = ORIGINAL.convert("L")


def decoded(given):
    opened = Picture.of(given, "here")
    image = opened.decode()
    assert (image.mode, image.size) == ("RGB", opened.size)
    return np.asarray(image, int)


FORMS = {
    "png": (saved(ORIGINAL), ORIGINAL, 0),
    "progressive jpeg": (saved(ORIGINAL, "JPEG", progressive=True, quality=95), ORIGINAL, 4),
    "cmyk": (saved(ORIGINAL.convert("CMYK"), "JPEG", quality=95), ORIGINAL, 4),
    "webp": (saved(ORIGINAL, "WEBP", lossless=True), ORIGINAL, 0),
    "animation": (saved(ORIGINAL, "GIF", save_all=True, append_images=[picture(1)]), ORIGINAL, 6),
    "palette": (saved(ORIGINAL.quantize()), ORIGINAL.quantize(), 0),
    "16 bits": (saved(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY, 0),
    "one bit": (saved(GREY.convert("1")), GREY.convert("1"), 0),
    "an image of Pillow's": (ORIGINAL.convert("CMYK"), ORIGINAL, 0),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_its_colours(name):
    given, expected, error = FORMS[name]
    assert np.abs(decoded(given) - np.asarray(expected.convert("RGB"))).mean() <= error


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF")])
def test_what_is_transparent_is_white(mode, format):
    image = Image.new(mode, (2, 1))
    image.putpixel((0, 0), (*[0] * (len(mode) - 1), 255))
    assert decoded(saved(image, format)).tolist() == [[[0] * 3, [255] * 3]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_is_turned_upright(format, tmp_path):
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        (path := tmp_path / "image").write_bytes(saved(ORIGINAL, format, exif=exif))
        with Image.open(path) as image:
            assert np.array_equal(decoded(path.read_bytes()), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_no_other_tag_of_exif_is_read(format, recwarn):
    tags = [struct.pack("<2H2I", 1000 + index, 7, 10**6, 8) for index in range(50)]
    tags.append(struct.pack("<2H2I", 0x0112, 3, 1, 6))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags)
    assert decoded(saved(ORIGINAL, format, exif=exif)).shape == (60, 40, 3)
    assert not recwarn.list


def test_a_video_after_a_jpeg_is_not_taken_for_scans():
    jpeg = FORMS["progressive jpeg"][0]
    assert np.array_equal(decoded(jpeg + np.random.default_rng(0).bytes(2**23)), decoded(jpeg))


def test_a_huge_image_is_halved_to_the_size_that_was_foretold(monkeypatch):
    monkeypatch.setattr(pictures, "HALVED_ABOVE", 100)
    assert decoded(saved(picture(0, 31, 20))).shape == (10, 16, 3)


def chunk(kind, content):
    return (
        struct.pack(">I", len(content))
        + kind
        + content
        + struct.pack(">I", zlib.crc32(kind + content))
    )


def png_header(width, height, between=b""):
    header = chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + between + chunk(b"IDAT", b"")


def with_scans(jpeg, count):
    return jpeg[: jpeg.index(b"\xff\xda")] + b"\xff\xda\0\x08\x01\x01\0\0\x3f\0" * count


REFUSED = {
    "not a PNG, JPEG, WebP or GIF": lambda: saved(ORIGINAL, "TIFF"),
    "cannot be read": lambda: saved(ORIGINAL)[:20],
    "is 30000 by 30000": lambda: png_header(30_000, 30_000),
    "is 1 by 40000": lambda: png_header(1, 40_000),
    "more than 33554432 bytes": lambda: bytes(2**25 + 1),
    "too many parts": lambda: png_header(1, 1, chunk(b"tIME", b"") * 100_000),
    "more than 100 scans": lambda: with_scans(saved(ORIGINAL, "JPEG"), 101),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_limits_are_checked_before_any_pixel_is_decoded(cause):
    with pytest.raises(RequestError, match=f"The image at here .*{cause}"):
        Picture.of(REFUSED[cause](), "here")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_file_that_was_cut_short_is_refused(format):
    data = saved(picture(0, 300, 300), format)
    with pytest.raises(RequestError, match="The image at here"):
        decoded(data[: len(data) // 2])


def test_opening_a_gif_fills_no_background(monkeypatch):
    gif = saved(ORIGINAL, "GIF", disposal=2)
    monkeypatch.setattr(Image.core, "fill", lambda *_: pytest.fail("pixels before the limits"))
    assert Picture.of(gif, "here").size == ORIGINAL.size


def test_base64_in_its_usual_forms():
    data = bytes(range(256)) * 2
    for text in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        part = {"image_url": f"data:application/octet-stream;base64,{text.decode()}"}
        assert source_of(part, "here", ()) == data


def test_only_a_listed_host_is_allowed():
    hosts = {"a.example", "b.example:8080", "[::1]"}
    allowed = [
        "https://A.example/x",
        "http://a.example:81",
        "http://b.example:8080",
        "http://[::1]/",
    ]
    assert all(is_allowed(url, hosts) for url in allowed)
    others = [
        "a.example.c.example",
        "a.example@c.example",
        "c.example\\@a.example",
        "b.example",
        "",
    ]
    assert not any(is_allowed(f"http://{host}/a.example", hosts) for host in others)
