"""Who may call: the API keys, and the origins whose pages a browser may call from."""

import hashlib
import ipaddress
import os
import re

from quart import Request

from triolet.server.api.errors import ApiError
from triolet.server.api.options import API_KEY_VARIABLE, ApiOptions, check_key

_ORIGIN = re.compile(r"[!-~]{1,512}")
_HEADER_NAMES = re.compile(r"[-\w, ]{1,4096}", re.ASCII)
_OWN_ORIGIN = re.compile(r"https?://((?:\[([0-9a-f:.]+)\]|([^:/]+))(?::\d+)?)")


def _digest(key: str) -> bytes:
    # Only digests are compared, so the time taken tells nothing of a key, not even its length.
    return hashlib.sha256(key.encode()).digest()


def _offered(request: Request) -> list[str]:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    bearers = [bearer.strip()] if scheme.lower() == "bearer" else []
    return [*bearers, request.headers.get("X-Api-Key", "")]


class Access:
    """Checks a request's API key and origin, and gives its CORS headers."""

    def __init__(self, options: ApiOptions) -> None:
        key = options.api_key
        if key is None and (key := os.environ.get(API_KEY_VARIABLE)) is not None:
            check_key(key, API_KEY_VARIABLE)
        self._keys = {_digest(each) for each in ([key] if isinstance(key, str) else key or ())}
        self._origins = options.allowed_origins

    def check_key(self, request: Request) -> None:
        if self._keys and not self._accepted(request):
            message = "The API key is missing or wrong. Send it as a Bearer token or in x-api-key."
            raise ApiError(401, message, code="invalid_api_key")

    def owner(self, request: Request) -> bytes:
        """Whose stored responses it sees. An open server goes by whatever key it is sent."""
        if self._keys:
            return self._accepted(request)[0]
        return _digest(next(filter(None, _offered(request)), ""))

    def _accepted(self, request: Request) -> list[bytes]:
        return [each for each in map(_digest, _offered(request)) if each in self._keys]

    def check_origin(self, request: Request) -> None:
        """CORS alone only hides the reply: a page could still spend the server's time."""
        origin = request.headers.get("Origin")
        if origin is not None and not self._lists(origin) and not self._is_own(origin, request):
            message = "Pages from this origin may not call the server; see --allowed-origins."
            raise ApiError(403, message, code="origin_not_allowed")

    def cors_headers(self, request: Request) -> dict[str, str]:
        if not self._origins:
            return {}
        headers = {"Vary": "Origin"}
        if not self._lists(origin := request.headers.get("Origin", "")):
            return headers
        headers["Access-Control-Allow-Origin"] = origin
        headers["Access-Control-Expose-Headers"] = (
            "Request-Id, Retry-After, X-Relaxed-Keywords, X-Request-Id, X-Should-Retry"
        )
        if is_preflight(request):
            headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            headers["Access-Control-Allow-Private-Network"] = "true"
            headers["Access-Control-Max-Age"] = "7200"
            wanted = request.headers.get("Access-Control-Request-Headers", "")
            if _HEADER_NAMES.fullmatch(wanted):
                headers["Access-Control-Allow-Headers"] = wanted
        return headers

    def _lists(self, origin: str) -> bool:
        return origin in self._origins or ("*" in self._origins and bool(_ORIGIN.fullmatch(origin)))

    def _is_own(self, origin: str, request: Request) -> bool:
        match = _OWN_ORIGIN.fullmatch(origin)
        if not match or match[1] != request.headers.get("Host", "").lower():
            return False
        # Anyone can point a name of their own at this machine (DNS rebinding), and so be its own
        # origin. That gains nothing where there is a key.
        host = match[2] or match[3]
        return bool(self._keys) or host == "localhost" or _is_address(host)


def is_preflight(request: Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
