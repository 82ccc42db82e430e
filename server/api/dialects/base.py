"""The base classes of the POST routes: how a body is parsed, and how a reply is serialized."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from triolet.model.runtime.interface import Vectors
from triolet.server.api.dialects.fields import JsonObject, Refused, refuse
from triolet.server.api.encoding import LazyText, to_json
from triolet.server.api.errors import ApiError
from triolet.server.api.models import Models
from triolet.server.common.errors import invalid
from triolet.server.common.output import Chunk
from triolet.server.engine.core import AnyInputs
from triolet.server.engine.pooling import PoolingInputs, Task
from triolet.server.engine.request import Inputs, Request


def named_event(name: str, /, **fields: Any) -> str:
    return f"event: {name}\ndata: {to_json({'type': name, **fields})}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class TurnsOutLarge(Exception):
    """A small body names much stored text, so it must be read again, among the large ones."""


class Endpoint(ABC):
    """One request to a route that takes JSON. Its errors have OpenAI's shape, unless overridden."""

    body_type: ClassVar[type]
    refused: ClassVar[Mapping[str, Refused]] = {}
    id_prefix: ClassVar[str] = "req-"
    task: ClassVar[Task | None] = None  # that its model must be able to do
    is_large = False  # it is read in a thread for large requests

    def __init__(self, models: Models, request_id: str) -> None:
        self.core = models.default(self.task)  # until `check` has seen which one the body names
        self._models = models
        self.id = request_id
        self.created = int(time.time())
        self.spellings: dict[str, str] = {}  # the client's name for a field, by the engine's

    def check(self, body: JsonObject) -> None:
        if (model := body.get("model")) is not None and not isinstance(model, str):
            raise invalid("model", "must be a string")
        self.core = self._models.choose(model, self.task)
        refuse(body, self.refused)

    def abandon(self) -> None:  # noqa: B027
        """Called once the request has ended, in whatever way."""

    def respell(self, failure: ApiError) -> None:
        if failure.param and (spelling := self.spellings.get(failure.param)):
            failure.message = failure.message.replace(failure.param, spelling, 1)
            failure.param = spelling

    @staticmethod
    def error_body(failure: ApiError) -> JsonObject:
        kind = "server_error" if failure.status >= 500 else "invalid_request_error"
        error = {"message": failure.message, "type": kind}
        return {"error": error | {"param": failure.param, "code": failure.code}}


class Query(Endpoint):
    """Answered without running the model."""

    @abstractmethod
    def answer(self, body: JsonObject) -> JsonObject:
        """Runs off the event loop."""


class ModelRoute(Endpoint):
    """A route that runs the model."""

    request: Request  # set before anything is serialized
    echoed_bytes = 0  # of the body, which the reply repeats and so keeps

    @abstractmethod
    def read(self, body: JsonObject) -> AnyInputs:
        """Runs off the event loop."""

    def build(self, body: JsonObject) -> Request:
        return self.core.build(self.read(body))


class Dialect(ModelRoute):
    """A route that generates: it parses its body into `Inputs`, and serializes the chunks.

    Streamed, it is asked for `opening`, `frames` and then `closing` or `error_frames`.
    """

    heartbeat: ClassVar[str] = ": heartbeat\n\n"
    task = "generate"
    stream = False  # set by `read`

    @abstractmethod
    def read(self, body: JsonObject) -> Inputs: ...

    def opening(self) -> LazyText:
        return ""

    @abstractmethod
    def frames(self, index: int, chunk: Chunk) -> LazyText: ...

    @abstractmethod
    def closing(self) -> LazyText: ...

    @abstractmethod
    def error_frames(self, failure: ApiError) -> LazyText: ...

    @abstractmethod
    def whole(self, sequences: Sequence[Sequence[Chunk]]) -> JsonObject:
        """For `json_pieces`."""


class PoolingRoute(ModelRoute):
    """A route whose reply is made from a vector for each text."""

    @abstractmethod
    def read(self, body: JsonObject) -> PoolingInputs: ...

    @abstractmethod
    def whole(self, vectors: Sequence[Vectors]) -> JsonObject:
        """For `json_pieces`."""
