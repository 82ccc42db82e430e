"""What is kept of a response, and how later requests find it."""

import re
import sys

import attrs

from triolet.server.api.dialects.fields import JsonObject
from triolet.server.api.encoding import RawJson, to_json
from triolet.server.api.errors import ApiError
from triolet.server.api.store import ENTRY_BYTES, Store

ID_PREFIX = "resp_"
ITEM_BYTES = 1024  # what an output item holds besides its text
LARGEST_SHARE = 8  # no response takes more than an eighth of the store

_PARSED = 32  # the most bytes that a character of JSON takes once it is parsed
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})([0-9a-f]{4,8})")
_OFF = " No responses are stored here; send the whole conversation in input."


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, so items need no index of their own."""
    return f"{prefix}_{response_id.removeprefix(ID_PREFIX)}{index:04x}"


def size_of(value: RawJson) -> int:
    return sum(map(len, value.slices))


@attrs.frozen
class Output:
    """A response's items. They are kept apart from the rest, which is far larger, and which a
    client that refers to items never reads."""

    items: tuple[JsonObject, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, items: list[JsonObject]) -> "Output":
        return cls(tuple(items), tuple(ITEM_BYTES + _text_bytes(item) for item in items))


def _text_bytes(item: JsonObject) -> int:
    (holder,) = item.get("content") or [item]
    value = holder.get("text") or holder.get("input") or holder.get("arguments", "")
    return sys.getsizeof(value) if isinstance(value, str) else _PARSED * len(to_json(value))


@attrs.frozen
class StoredResponse:
    """It needs no earlier response: a chain is never walked, and no eviction breaks its middle."""

    body: JsonObject  # for `json_pieces`
    history: RawJson  # the conversation that it answered
    output: Output
    size: int


@attrs.frozen
class StoredResponses:
    """Those of one API key."""

    _store: Store = attrs.Factory(lambda: Store(0, 0))
    _owner: bytes = b""

    @property
    def largest(self) -> int:
        """The most bytes that one may take. 0 if none are stored."""
        return self._store.max_bytes // LARGEST_SHARE

    def has_room(self, size: int) -> bool:
        return size + 2 * ENTRY_BYTES <= self.largest

    def keep(self, name: str, response: StoredResponse) -> None:
        self._store.put((self._owner, StoredResponse, name), response, response.size)

    def keep_output(self, name: str, output: Output) -> None:
        if self.has_room(size := sum(output.sizes)):
            self._store.put((self._owner, Output, name), output, size)

    def get(self, name: str) -> StoredResponse:
        if (found := self._find(name)) is None:
            raise self._missing(404, f"Response with id {name[:200]!r}")
        return found

    def previous(self, name: str) -> StoredResponse:
        if (found := self._find(name)) is None:
            subject, code = (
                f"Previous response with id {name[:200]!r}",
                "previous_response_not_found",
            )
            raise self._missing(400, subject, "previous_response_id", code)
        return found

    def item(self, name: str) -> tuple[JsonObject, int]:
        """With its size."""
        if match := _ITEM_ID.fullmatch(name):
            output = self._store.get((self._owner, Output, ID_PREFIX + match[1]))
            index = int(match[2], 16)
            if output and index < len(output.items) and output.items[index]["id"] == name:
                return output.items[index], output.sizes[index]
        raise self._missing(404, f"Item with id {name[:200]!r}", "input")

    def delete(self, name: str) -> None:
        if not sum(self._store.delete((self._owner, k, name)) for k in (StoredResponse, Output)):
            raise self._missing(404, f"Response with id {name[:200]!r}")

    def _find(self, name: str) -> StoredResponse | None:
        found: StoredResponse | None = self._store.get((self._owner, StoredResponse, name))
        return found

    def _missing(
        self, status: int, subject: str, param: str | None = None, code: str | None = None
    ) -> ApiError:
        # Clients match on OpenAI's wording, and then send the whole conversation.
        message = f"{subject} not found.{'' if self.largest else _OFF}"
        return ApiError(status, message, param=param, code=code)
