"""The page at /. Its files are static, and hold nothing that a key should guard."""

import base64
import hashlib
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files


@cache
def page_files() -> Mapping[str, tuple[bytes, dict[str, str]]]:
    """Each file's content and headers. The policy lets the page's own code run, and no other."""
    text = files("triolet.server.page").joinpath("index.html").read_text(encoding="utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, content in re.findall(r"<(style|script)[^>]*>(.*?)</\1>", text, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    headers = {
        "Content-Type": "text/html; charset=utf-8",
        "Content-Security-Policy": "; ".join(policy),
        "Cache-Control": "no-cache",
    }
    return {"index.html": (text.encode(), headers)}
