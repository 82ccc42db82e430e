"""The one request that every dialect reads into, and how each words the one stream of chunks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs

from triolet.server.api.failures import Failure
from triolet.server.api.fields import JsonObject, Refused, refuse
from triolet.server.engine.core import Core
from triolet.server.engine.errors import invalid
from triolet.server.engine.output import Chunk
from triolet.server.engine.prompts import Prompt
from triolet.server.engine.request import Request
from triolet.server.engine.sampling import Sampling

MAX_CHOICES = 128

# ASCII, because some clients split lines at U+2028 and U+0085. A callable in a payload is called
# when it is reached: a large reply is never built whole, and the encoder lets go of the GIL there.
to_json = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=lambda build: build()
).encode


def named_event(name: str, /, **fields: Any) -> str:
    return f"event: {name}\ndata: {to_json({'type': name, **fields})}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@attrs.frozen
class Order:
    """Sequence `i` is choice `i % n` of prompt `i // n`."""

    prompts: Sequence[Prompt]
    sampling: Sampling
    n: int = attrs.field(default=1)
    stream: bool = False

    @n.validator
    def _check_n(self, _: object, n: int) -> None:
        if not 1 <= n <= MAX_CHOICES:
            raise invalid("n", f"must be from 1 to {MAX_CHOICES}")


class Endpoint(ABC):
    """One request to a route that takes JSON. Its errors have OpenAI's shape, unless overridden."""

    body_type: ClassVar[type]
    refused: ClassVar[Mapping[str, Refused]] = {}
    id_prefix: ClassVar[str] = "req-"

    def __init__(self, core: Core, request_id: str) -> None:
        self.core = core
        self.id = request_id
        self.created = int(time.time())
        self.spellings: dict[str, str] = {}  # the client's name for a field, by the engine's

    def check(self, body: JsonObject) -> None:
        if (model := body.get("model")) is not None and not isinstance(model, str):
            raise invalid("model", "must be a string")
        if model:
            check_model(model, self.core)
        refuse(body, self.refused)

    def respell(self, failure: Failure) -> None:
        if failure.param and (spelling := self.spellings.get(failure.param)):
            failure.message = failure.message.replace(failure.param, spelling, 1)
            failure.param = spelling

    @staticmethod
    def error_body(failure: Failure) -> JsonObject:
        kind = "server_error" if failure.status >= 500 else "invalid_request_error"
        error = {"message": failure.message, "type": kind}
        return {"error": error | {"param": failure.param, "code": failure.code}}


class Query(Endpoint):
    """Answered without running the model."""

    @abstractmethod
    def answer(self, body: JsonObject) -> JsonObject:
        """Runs off the event loop."""


class Dialect(Endpoint):
    """Streamed, it is asked for `opening`, `frames` and then `closing` or `error_frames`."""

    heartbeat: ClassVar[str] = ": heartbeat\n\n"
    requests: Sequence[Request]  # one for each sequence; set before any wording is asked for
    repeats_prompt = False  # a sequence's first chunk is as large as its prompt

    @abstractmethod
    def read(self, body: JsonObject) -> Order:
        """Runs off the event loop."""

    def opening(self) -> str:
        return ""

    @abstractmethod
    def frames(self, index: int, chunk: Chunk) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def error_frames(self, failure: Failure) -> str: ...

    @abstractmethod
    def whole(self, sequences: Sequence[Sequence[Chunk]]) -> JsonObject: ...


def check_model(model: str, core: Core) -> None:
    if model != core.name:
        message = f"The model {model!r:.200} does not exist. This server has {core.name!r}."
        raise Failure(404, message, param="model", code="model_not_found")
