"""Finds the bytes that an image part stands for. JSON can name no file, and only listed hosts."""

import binascii
import os
import re
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

from triolet.server.text.images.pictures import MAX_BYTES, bad_image

FETCHED: ContextVar[Mapping[str, bytes]] = ContextVar("fetched")
"""By URL, while a request is read for the second time."""

_DATA_URL = re.compile(r"\s{0,8}data:[^,]{0,200};\s?base64,", re.IGNORECASE)
_PORTS = {"http": 80, "https": 443}
MAX_URL = 2**13


class NeedsFetching(Exception):
    """The request must be read again, once these are in `FETCHED`."""

    def __init__(self, params: Mapping[str, str]) -> None:
        self.params = params  # where the request has each URL


def source_of(
    part: Mapping[str, Any], param: str, hosts: Collection[str]
) -> bytes | Image.Image | str:
    """A string is a URL that may be fetched, and has not been yet."""
    keys = "image_url", "image", "url", "path"
    given = next((part[key] for key in keys if part.get(key) is not None), None)
    given = given.get("url") if isinstance(given, Mapping) else given
    if isinstance(given, os.PathLike):
        try:
            with open(given, "rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            raise bad_image(param, f"cannot be read: {error}") from None
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if isinstance(given, Image.Image):
        return given
    if not isinstance(given, str):
        raise bad_image(param, "has no URL; this server stores no files")
    if head := _DATA_URL.match(given):
        return _from_base64(given[head.end() :], param)
    if not given[:8].lower().startswith(("http://", "https://")):
        advice = "This server reads no file for a client; in Python, pass a pathlib.Path"
        raise bad_image(param, f"must be a data: URL in base64. {advice}")
    if not is_allowed(given, hosts):
        advice = "Send a data: URL, or start the server with --allowed-media-domains"
        raise bad_image(param, f"is not at a host that this server fetches from. {advice}")
    return FETCHED.get({}).get(given, given)


def host_of(url: str) -> tuple[str, int] | None:
    """None for a URL that different programs might read differently."""
    try:
        parts = urlsplit(url) if len(url) <= MAX_URL else None
        if parts is None or not parts.hostname or re.search(r"[@\\\s]", parts.netloc):
            return None
        return parts.hostname, parts.port or _PORTS[parts.scheme]
    except (ValueError, KeyError):
        return None


def is_allowed(url: str, hosts: Collection[str]) -> bool:
    """A listed host may have a port. One that has none is allowed at any."""
    if (found := host_of(url)) is None:
        return False
    host = f"[{found[0]}]" if ":" in found[0] else found[0]
    return host in hosts or f"{host}:{found[1]}" in hosts


def _from_base64(text: str, param: str) -> bytes:
    """Line breaks are skipped. Either alphabet will do, with or without padding."""
    try:
        plain = text.encode("ascii").translate(bytes.maketrans(b"-_", b"+/"))
        return binascii.a2b_base64(plain + b"==")
    except ValueError:
        raise bad_image(param, "is not valid base64") from None
