"""The page at /. It is one static file, and holds nothing that a key should guard."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files


@cache
def page() -> tuple[str, dict[str, str]]:
    """Its text and headers. The policy lets its own script and style run, and nothing else."""
    text = files("triolet.server.page").joinpath("index.html").read_text(encoding="utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, content in re.findall(r"<(style|script)[^>]*>(.*?)</\1>", text, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return text, {"Content-Security-Policy": "; ".join(policy), "Cache-Control": "no-cache"}
