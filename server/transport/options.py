"""Where and how the server listens. Each option is a keyword of `serve` and a flag."""

import os
from typing import Any

import attrs

from triolet.model.validators import not_negative, option


def _port(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value <= 65535:
        raise ValueError(f"{field.name} must be an integer from 0 to 65535, not {value!r}")


def _name(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    # An unset shell variable must not come to mean every interface, or no TLS.
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ValueError(f"{field.name} must be a string that is not empty, not {value!r}")


@attrs.frozen(kw_only=True)
class HostOptions:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 for every one.", _name)
    port: int = option(8000, "The port to listen on; 0 picks a free one.", _port)
    uds: str | None = option(None, "A Unix socket to listen on, in place of the port.", _name)
    ssl_certfile: str | None = option(None, "A PEM certificate chain. Turns TLS on.", _name)
    ssl_keyfile: str | None = option(
        None, "The certificate's PEM key, if it is in a file of its own.", _name
    )
    shutdown_timeout: float = option(
        25.0, "Seconds that requests in progress get to finish after SIGTERM.", not_negative
    )
