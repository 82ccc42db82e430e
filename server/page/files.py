"""The page at /. Its files are static, and hold nothing that a key should guard."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import PurePath

_MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@cache
def page_files() -> Mapping[str, tuple[bytes, dict[str, str]]]:
    """Each file's content and headers. The policy lets the page's own code run, and no other."""
    return {
        file.name: (file.read_bytes(), {"Content-Type": f"{kind}; charset=utf-8"} | _HEADERS)
        for file in files("triolet.server.page").iterdir()
        if (kind := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }
