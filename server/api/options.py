"""The application's options. Each is a keyword of `create_app` and a flag of the command line."""

import json
import re
from collections.abc import Iterable

import attrs
from attrs.validators import matches_re

from triolet.model.validators import integer, must_be, not_negative, option, positive

API_KEY_VARIABLE = "TRIOLET_API_KEY"

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\s/?#@*]+", re.ASCII)
_DEFAULT_PORT = re.compile(r"(http://.*):80|(https://.*):443")


def check_key(key: object, name: str) -> None:
    # An empty key is usually an unset shell variable, and must not leave the server open.
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key):
        raise ValueError(f"{name} must be one or more visible ASCII characters, with no spaces")


def _origins(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """A list, or one string: comma-separated, or a JSON array as vLLM takes it."""
    names = [given] if isinstance(given, str) else list(given or ())
    origins: list[str] = []
    for name in names:
        try:
            origins += map(str, json.loads(name) if name.startswith("[") else name.split(","))
        except ValueError:
            raise ValueError(f"allowed_origins is not a valid JSON array: {name!r}") from None
    return tuple(_as_browsers_send(origin) for origin in origins if origin.strip())


def _as_browsers_send(given: str) -> str:
    origin = given.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise ValueError(f"allowed_origins takes * or scheme://host[:port], not {given!r}")
    return match[1] or match[2] if (match := _DEFAULT_PORT.fullmatch(origin)) else origin


_prefix = must_be("the start of a Prometheus name", matches_re(r"([A-Za-z_:][A-Za-z0-9_:]*)?"))


@attrs.frozen(kw_only=True)
class ApiOptions:
    api_key: str | None = attrs.field(
        default=None,
        validator=attrs.validators.optional(lambda _, field, key: check_key(key, field.name)),
        repr=False,
        metadata={"help": f"The key that clients must send. Default: ${API_KEY_VARIABLE}, if set."},
    )
    allowed_origins: tuple[str, ...] = attrs.field(
        default=(),
        converter=_origins,
        metadata={"help": "Origins whose pages may call the server, comma-separated; * for any."},
    )
    stall_timeout: float = option(
        30.0, "Seconds that a client may neither send nor read before it is dropped.", positive()
    )
    request_timeout: float | None = option(
        None, "Seconds after which a request ends with an error. Default: no limit.", positive()
    )
    heartbeat_interval: float = option(
        15.0, "Seconds between heartbeats on a silent stream; 0 sends none.", not_negative
    )
    response_store_mib: int = option(
        256, "MiB of memory in which /v1/responses keeps responses; 0 keeps none.", integer(0)
    )
    response_store_seconds: float = option(
        86400.0, "Seconds for which a stored response is kept after its last use.", positive()
    )
    metric_prefix: str = option(
        "triolet_", "What metric names start with; vllm: suits vLLM's dashboards.", _prefix
    )
