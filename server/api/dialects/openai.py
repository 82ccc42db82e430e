"""What OpenAI's chat and completions dialects share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, ClassVar

import attrs

from triolet.server.api.dialects.base import Dialect
from triolet.server.api.dialects.fields import JsonObject, Refused, read
from triolet.server.api.dialects.sampling_fields import SamplingFields, sampling_of
from triolet.server.api.encoding import Items, LazyText, json_pieces, to_json
from triolet.server.api.errors import ApiError
from triolet.server.api.models import Models
from triolet.server.common.errors import invalid
from triolet.server.common.logprobs import Logprob
from triolet.server.common.output import Chunk, Usage, fold
from triolet.server.engine.request import Inputs
from triolet.server.text.prompts import Prompt

_NO_BEAMS = Refused("there is no beam search", (1,))
REFUSED = {
    "best_of": Refused("ask for n choices with logprobs, and pick one", (1,)),
    "use_beam_search": _NO_BEAMS,
    "length_penalty": _NO_BEAMS,
    "logits_processors": Refused("requests cannot name code to run"),
    "guided_whitespace_pattern": Refused("whitespace in JSON is always bounded"),
    "structural_tag": Refused("use tools or a grammar"),
}
# A whole reply of vLLM's always has these, and its clients read them without looking.
_NULL_IN_REPLY = dict.fromkeys(("service_tier", "system_fingerprint", "kv_transfer_params"))
NULL_PROMPT_FIELDS = dict.fromkeys(("prompt_token_ids", "prompt_logprobs"))


@attrs.frozen(kw_only=True)
class StreamOptions:
    include_usage: bool = False
    continuous_usage_stats: bool = False


@attrs.frozen(kw_only=True)
class SharedFields(SamplingFields):
    model: str | None = None
    n: int = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: dict[str, float] | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: JsonObject | None = None
    structured_outputs: JsonObject | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    # llama.cpp's:
    grammar: str | None = None
    json_schema: JsonObject | str | None = None


@attrs.frozen(kw_only=True)
class NamedSchema:
    schema: JsonObject | None = None
    strict: Any = False  # only true counts


@attrs.frozen(kw_only=True)
class OutputFormat:
    type: str
    json_schema: NamedSchema | None = None
    schema: JsonObject | None = None  # where the Responses and Anthropic dialects put it
    strict: Any = False


def read_format(given: JsonObject | None, param: str) -> JsonObject | None:
    """A `response_format`, as `structured_outputs`."""
    if not given or (wanted := read(OutputFormat, given, param)).type == "text":
        return None
    schema = wanted.json_schema.schema if wanted.json_schema else wanted.schema
    if wanted.type not in ("json_object", "json_schema"):
        raise invalid(f"{param}.type", "must be text, json_object or json_schema")
    if wanted.type == "json_schema" and schema is None:
        raise invalid(param, "of type json_schema needs a schema")
    strict = wanted.strict is True or bool(wanted.json_schema and wanted.json_schema.strict is True)
    return {"json_object": True} if schema is None else {"json": schema, "strict": strict}


def _token_keys(bias: dict[str, float] | None) -> dict[int, float] | None:
    if bias and not all(key.isascii() and key.isdigit() and len(key) < 19 for key in bias):
        raise invalid("logit_bias", "must be keyed by token ids")
    return {int(key): value for key, value in bias.items()} if bias else None


class OpenAiDialect(Dialect):
    """A dialect whose reply is a list of choices."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # Of a whole reply, unless they were asked for:
    null_in_reply: ClassVar[Mapping[str, None]] = {}
    null_in_choice: ClassVar[Mapping[str, None]] = {"token_ids": None}

    def __init__(self, models: Models, request_id: str) -> None:
        super().__init__(models, request_id)
        self._usages: dict[int, Usage] = {}

    def _inputs(self, fields: SharedFields, prompts: Sequence[Prompt], **sampling: Any) -> Inputs:
        # Not the fields themselves: they hold the body's text, which nothing needs after this.
        self.stream = fields.stream
        self._options = fields.stream_options
        self._return_token_ids = fields.return_token_ids
        self._tokens_as_ids = fields.return_tokens_as_token_ids
        self._return_prompt_logprobs = fields.prompt_logprobs is not None
        self._head = f"data: {to_json(self._envelope(self.chunk_object))[:-1]}"
        self._tail = ',"usage":null}\n\n' if self._options.include_usage else "}\n\n"
        sampling.setdefault("prompt_logprobs", fields.prompt_logprobs)
        sampling["logit_bias"] = _token_keys(fields.logit_bias)
        sampling["structured_outputs"] = self._structure(fields)
        return Inputs(prompts, sampling_of(fields, **sampling), fields.n)

    def _structure(self, fields: SharedFields) -> JsonObject | None:
        given = {
            "response_format": read_format(fields.response_format, "response_format"),
            "structured_outputs": fields.structured_outputs,
        }
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(fields, f"guided_{kind}")) is not None:
                given[f"guided_{kind}"] = {kind: value}
        if not any(given.values()):  # a client for several servers may send llama.cpp's as well
            given["grammar"] = {"grammar": fields.grammar} if fields.grammar else None
            if fields.json_schema not in (None, ""):
                given["json_schema"] = {"json": fields.json_schema}
        names = [name for name, value in given.items() if value]
        if len(names) > 1:
            raise invalid(names[1], f"cannot be combined with {names[0]}")
        if not names:
            return None
        self.spellings["structured_outputs"] = names[0]
        return given[names[0]]

    def _envelope(self, kind: str) -> JsonObject:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.core.name}

    @abstractmethod
    def _plain_choice(self, index: int, text: str) -> str:
        """The JSON of a streamed choice that carries only text: the usual one, so kept short."""

    @abstractmethod
    def _choice(self, index: int, chunk: Chunk, *, first: bool, whole: bool) -> JsonObject: ...

    def _token_name(self, token: int) -> str:
        """What logprobs call it."""
        if self._tokens_as_ids:
            return f"token_id:{token}"
        return token_text(self.core.encoder.vocabulary.piece(token))

    def _prompt_fields(self, index: int, chunk: Chunk) -> JsonObject:
        """vLLM's additions to a sequence's first chunk."""
        fields: JsonObject = {}
        if self._return_token_ids:
            fields["prompt_token_ids"] = Items(self.request.jobs[index].prompt)
        if self._return_prompt_logprobs:
            fields["prompt_logprobs"] = Items(
                chain([None], map(_by_token_id, chunk.prompt_logprobs))
            )
        return fields

    def _shared_fields(self, chunk: Chunk) -> JsonObject:
        fields: JsonObject = {"finish_reason": chunk.finish_reason}
        if chunk.finish_reason is not None:
            fields["stop_reason"] = chunk.stop_reason
        if self._return_token_ids:
            fields["token_ids"] = Items(chunk.token_ids)
        return fields

    def _top_level_fields(self, chunk: Chunk) -> JsonObject:
        return {}

    def frames(self, index: int, chunk: Chunk) -> LazyText:
        first = index not in self._usages
        self._usages[index] = chunk.usage
        tail = self._tail
        if self._options.continuous_usage_stats:
            tail = f',"usage":{to_json(_usage([chunk.usage], 1))}}}\n\n'
        has_more = chunk.reasoning or chunk.tool_calls or chunk.logprobs or self._return_token_ids
        if first or chunk.finish_reason or has_more:
            return self._full_frame(index, chunk, first, tail)
        return f'{self._head},"choices":[{self._plain_choice(index, chunk.text)}]{tail}'

    def _full_frame(self, index: int, chunk: Chunk, first: bool, tail: str) -> Iterator[str]:
        yield f'{self._head},"choices":'
        yield from json_pieces([self._choice(index, chunk, first=first, whole=False)])
        for name, value in self._top_level_fields(chunk).items() if first and not index else ():
            yield f',"{name}":'
            yield from json_pieces(value)
        yield tail

    def closing(self) -> str:
        if not self._options.include_usage:
            return "data: [DONE]\n\n"
        usage = _usage([usage for _, usage in sorted(self._usages.items())], self.request.n)
        return f'{self._head},"choices":[],"usage":{to_json(usage)}}}\n\ndata: [DONE]\n\n'

    def error_frames(self, failure: ApiError) -> str:
        # No [DONE]: a client that ignores the error must still see a stream that was cut short.
        return f"data: {to_json(self.error_body(failure))}\n\n"

    def whole(self, sequences: Sequence[Sequence[Chunk]]) -> JsonObject:
        choices = (
            _with_nulls(
                self._choice(index, fold(chunks), first=True, whole=True), self.null_in_choice
            )
            for index, chunks in enumerate(sequences)
        )
        usage = _usage([chunks[-1].usage for chunks in sequences], self.request.n)
        body = self._envelope(self.whole_object) | {"choices": choices, "usage": usage}
        body |= self._top_level_fields(sequences[0][0])
        return _with_nulls(body, {**_NULL_IN_REPLY, **self.null_in_reply})


def _with_nulls(fields: JsonObject, nulls: Mapping[str, None]) -> JsonObject:
    return fields | {name: None for name in nulls if name not in fields}


def _usage(usages: Sequence[Usage], n: int) -> JsonObject:
    """A prompt counts once, however many choices it has."""
    prompt = sum([usage.prompt_tokens for usage in usages[::n]])
    completion = sum([usage.completion_tokens for usage in usages])
    cached = sum([usage.cached_tokens for usage in usages[::n]])
    reasoning = sum([usage.reasoning_tokens for usage in usages])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


def token_text(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _by_token_id(entry: Logprob) -> JsonObject:
    return {
        str(each.token_id): {
            "logprob": each.logprob,
            "rank": each.rank,
            "decoded_token": token_text(each.token_bytes),
        }
        for each in (entry, *entry.top)
    }
