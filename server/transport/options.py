"""Where and how the server listens. Each option is a keyword of `serve` and a flag."""

import os

import attrs
from attrs.validators import in_, instance_of, not_

from triolet.model.validators import integer, must_be, not_negative, option

AnyPath = str | os.PathLike[str]

# An unset shell variable must not come to mean every interface, or no TLS.
_name = must_be("a string that is not empty", instance_of((str, os.PathLike)), not_(in_([""])))


@attrs.frozen(kw_only=True)
class HostOptions:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 for every one.", _name)
    port: int = option(8000, "The port to listen on; 0 picks a free one.", integer(0, 65535))
    uds: AnyPath | None = option(None, "A Unix socket to listen on, in place of the port.", _name)
    ssl_certfile: AnyPath | None = option(None, "A PEM certificate chain. Turns TLS on.", _name)
    ssl_keyfile: AnyPath | None = option(
        None, "The certificate's PEM key, if it is in a file of its own.", _name
    )
    shutdown_timeout: float = option(
        25.0, "Seconds that requests in progress get to finish after SIGTERM.", not_negative
    )
