"""The application's options. Each is a keyword of `create_app` and a flag of the command line."""

import json
import re
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import attrs
from attrs.validators import matches_re

from triolet.model.validators import integer, must_be, not_negative, option, positive

API_KEY_VARIABLE = "TRIOLET_API_KEY"

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\s/?#@*]+", re.ASCII)
_DEFAULT_PORT = re.compile(r"(http://.*):80|(https://.*):443")
_ROOT_PATH = re.compile(r"/?((?!\.\.?(/|$))[-\w.~:@+=,]+(/|\Z))*", re.ASCII)
_OTEL_MODULES = ("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http")


def check_key(key: object, name: str) -> None:
    # An empty key is usually an unset shell variable, and must not leave the server open.
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key):
        raise ValueError(f"{name} must be one or more visible ASCII characters, with no spaces")


def _check_keys(_: object, field: "attrs.Attribute[Any]", given: Any) -> None:
    if isinstance(given, Sequence) and not isinstance(given, str) and given:
        for key in given:
            check_key(key, field.name)
    elif given is not None:  # an empty list too, which must not leave the server open
        check_key(given, field.name)


def _root_path(given: str | None) -> str:
    """With a slash before it and none after, or empty."""
    if not isinstance(given, str | None) or not _ROOT_PATH.fullmatch(given or ""):
        raise ValueError(f"root_path must be a path such as /llm, not {given!r}")
    return f"/{(given or '').strip('/')}".rstrip("/")


def _check_collector(_: object, field: "attrs.Attribute[Any]", url: object) -> None:
    # The URL is not quoted, since it may hold a password.
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_http = False
    if not is_http:
        example = "such as http://localhost:4318; gRPC is not supported"
        raise ValueError(f"{field.name} must be the URL of an OTLP/HTTP collector, {example}")
    if "@" in parts.netloc:
        raise ValueError(f"{field.name} must hold no password; set OTEL_EXPORTER_OTLP_HEADERS")
    if not all(map(_is_installed, _OTEL_MODULES)):
        raise ValueError(f"{field.name} needs OpenTelemetry: pip install 'triolet[otel]'")


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # of a package above it
        return False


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
    api_key: str | Sequence[str] | None = attrs.field(
        default=None,
        validator=_check_keys,
        repr=False,
        metadata={"help": f"A key that clients may use. May repeat. Default: ${API_KEY_VARIABLE}."},
    )
    allowed_origins: tuple[str, ...] = attrs.field(
        default=(),
        converter=_origins,
        metadata={"help": "Origins whose pages may call the server, comma-separated; * for any."},
    )
    root_path: str = attrs.field(
        default=None,
        converter=_root_path,
        metadata={"help": "The prefix under which a proxy offers the server, such as /llm."},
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
    otlp_traces_endpoint: str | None = option(
        None,
        "The URL of an OTLP/HTTP collector, which gets a span for each request.",
        _check_collector,
    )

    @property
    def traces_url(self) -> str | None:
        """A collector's URL that has no path gets OTLP's usual one."""
        if self.otlp_traces_endpoint is None:
            return None
        parts = urlsplit(self.otlp_traces_endpoint)
        return (parts if parts.path.strip("/") else parts._replace(path="/v1/traces")).geturl()
