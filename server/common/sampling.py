"""`Sampling`: how to generate. Checked on construction, as far as it can be without a model."""

import reprlib
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import islice
from types import MappingProxyType
from typing import Any

import attrs
from attrs.validators import and_, ge, gt, in_, instance_of, le, max_len, optional

from triolet.model.runtime.interface import MAX_LOGPROBS
from triolet.model.validators import NOT_BOOL, Validator, integer, must_be
from triolet.server.common.errors import RequestError
from triolet.server.common.json_limits import (
    MAX_GRAMMAR_CHARACTERS,
    JsonReader,
    TooDeep,
    TooLarge,
    write_json,
)
from triolet.server.common.schema_classes import SchemaClass, as_schema, is_schema_class

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_ALLOWED_TOKEN_IDS = 2**19  # more than any vocabulary
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
MAX_SALT_LENGTH = 1024
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def _refusal(name: str, wanted: str, value: object) -> RequestError:
    return RequestError(f"{name} must be {wanted}, not {shown(value)}.", name)


class _Brief(reprlib.Repr):
    def repr_int(self, value: int, level: int) -> str:
        # The repr of a huge integer is itself an error.
        return "a huge integer" if value.bit_length() > 128 else repr(value)

    def repr_dict(self, value: dict[Any, Any], level: int) -> str:
        return super().repr_dict(dict(islice(value.items(), self.maxdict + 1)), level)  # it sorts


def shown(value: object) -> str:
    """For an error's message. It takes no longer for a large value."""
    brief = _Brief()
    brief.maxlevel, brief.maxstring = 2, 60
    return brief.repr(value)[:60]


def is_integer(value: object, low: int, high: int = INT64_MAX) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and low <= value <= high


def _is_number(value: object, low: float, high: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high


def check_unicode(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"{name} is not valid Unicode: character {error.start} is a lone surrogate."
        raise RequestError(cause, name) from None


def _field(default: Any, validator: Validator, **bounds: float) -> Any:
    """`bounds` are in JSON Schema's words, for /openapi.json."""
    validator = optional(validator) if default is None else validator
    return attrs.field(default=default, validator=validator, metadata={"bounds": bounds})


def _integer(default: int | None, low: int, high: int = INT64_MAX) -> Any:
    bounds = {"minimum": low, "maximum": high}
    narrow = {word: bound for word, bound in bounds.items() if bound not in (INT64_MIN, INT64_MAX)}
    return _field(default, integer(low, high, _refusal), **narrow)


def _number(default: float | None, low: float, high: float, *, above: bool = False) -> Any:
    bounds = f"above {low:g} up to {high:g}" if above else f"from {low:g} to {high:g}"
    checks = instance_of((int, float)), NOT_BOOL, gt(low) if above else ge(low), le(high)
    ends = {"exclusiveMinimum" if above else "minimum": low, "maximum": high}
    return _field(default, must_be(f"a number {bounds}", *checks, refusal=_refusal), **ends)


def _switch(default: bool) -> Any:
    return _field(default, must_be("true or false", instance_of(bool), refusal=_refusal))


def _text(longest: int) -> Any:
    wanted = f"a string of at most {longest} characters"
    is_short = must_be(wanted, instance_of(str), max_len(longest), refusal=_refusal)
    return _field(None, and_(is_short, lambda _, field, text: check_unicode(text, field.name)))


def _stop_strings(value: str | Iterable[str] | None) -> tuple[str, ...]:
    if value is not None and (not isinstance(value, Iterable) or isinstance(value, Mapping)):
        raise _refusal("stop", "a string or a list of strings", value)
    stops = (value,) if isinstance(value, str) else tuple(value or ())
    if len(stops) > MAX_STOP_STRINGS:
        raise _refusal("stop", f"at most {MAX_STOP_STRINGS} strings", len(stops))
    for stop in stops:
        if not isinstance(stop, str) or len(stop) > MAX_STOP_LENGTH:
            raise _refusal("stop", f"strings of at most {MAX_STOP_LENGTH} characters", stop)
        check_unicode(stop, "stop")
    return tuple(filter(None, stops))  # some clients send "" for none


def _stop_token_ids(value: Iterable[int] | None) -> tuple[int, ...]:
    if value is not None and not isinstance(value, Iterable):
        raise _refusal("stop_token_ids", "a list of token ids", value)
    tokens = tuple(value or ())
    if len(tokens) > MAX_STOP_TOKEN_IDS:
        raise _refusal("stop_token_ids", f"at most {MAX_STOP_TOKEN_IDS} ids", len(tokens))
    for token in tokens:
        if not is_integer(token, 0):
            raise _refusal("stop_token_ids", "token ids", token)
    return tokens


def _allowed_token_ids(value: Iterable[int] | None) -> tuple[int, ...]:
    if value is not None and not isinstance(value, Iterable):
        raise _refusal("allowed_token_ids", "a list of token ids", value)
    if len(tokens := tuple(value or ())) > MAX_ALLOWED_TOKEN_IDS:
        raise _refusal("allowed_token_ids", f"at most {MAX_ALLOWED_TOKEN_IDS} ids", len(tokens))
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) <= INT64_MAX:
        return tokens  # the usual case, with no Python for each id
    for token in tokens:
        if not is_integer(token, 0):
            raise _refusal("allowed_token_ids", "token ids", token)
    return tokens


def _bad_words(value: Iterable[str] | None) -> tuple[str, ...]:
    if value is not None and (not isinstance(value, Iterable) or isinstance(value, str | Mapping)):
        raise _refusal("bad_words", "a list of strings", value)
    if len(words := tuple(value or ())) > MAX_BAD_WORDS:
        raise _refusal("bad_words", f"at most {MAX_BAD_WORDS} strings", len(words))
    for word in words:
        if not isinstance(word, str) or not 0 < len(word) <= MAX_BAD_WORD_LENGTH:
            raise _refusal("bad_words", f"strings of 1 to {MAX_BAD_WORD_LENGTH} characters", word)
        check_unicode(word, "bad_words")
    return words


def _logit_bias(value: Mapping[int, float] | None) -> Mapping[int, float]:
    if value is not None and not isinstance(value, Mapping):
        raise _refusal("logit_bias", "a mapping from token ids to numbers", value)
    for token, bias in (value or {}).items():
        if not is_integer(token, 0):
            raise _refusal("logit_bias", "keyed by token ids", token)
        if not _is_number(bias, -100, 100):
            raise _refusal("logit_bias", "numbers from -100 to 100", bias)
    return MappingProxyType(dict(value or {}))


def _too_large(problem: str) -> RequestError:
    name = "structured_outputs"
    return RequestError(f"{name} cannot be enforced: {problem}.", name, "invalid_grammar")


def _check_grammar_size(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise _too_large(f"it has more than {MAX_GRAMMAR_CHARACTERS} characters")


def _structured_outputs(
    value: Mapping[str, Any] | type[SchemaClass] | None,
) -> Mapping[str, Any] | None:
    """One kind, whose value nobody can change afterwards: a schema becomes its JSON."""
    name = "structured_outputs"
    if value is None:
        return None
    given = dict(value) if isinstance(value, Mapping) else {}
    if is_schema_class(schema := given.get("json", value)):
        given["json"] = as_schema(schema)
    if not isinstance(strict := given.pop("strict", None), bool | None):
        raise _refusal(name, "given true or false as strict", strict)
    match [(kind, spec) for kind, spec in given.items() if spec is not None and spec is not False]:
        case [("json", Mapping() | str() as schema)]:
            try:
                schema = JsonReader().parse(schema) if isinstance(schema, str) else schema
                kept = {"json": write_json(schema, MAX_GRAMMAR_CHARACTERS)}
                return MappingProxyType({**kept, "strict": True} if strict else kept)
            except (TooDeep, TooLarge) as error:
                raise _too_large(f"its schema {error}") from None
            except (TypeError, ValueError, RecursionError) as error:
                raise RequestError(f"{name} has a schema that is not JSON: {error}", name) from None
        case [("choice", [*choices])] if choices and all(isinstance(c, str) for c in choices):
            _check_grammar_size(sum(len(choice) + 5 for choice in choices))  # as Lark has them
            return MappingProxyType({"choice": tuple(choices)})
        case [("regex" | "grammar" as kind, str(text))]:
            _check_grammar_size(len(text))
            return MappingProxyType({kind: text})
        case [("json_object", True)]:
            return MappingProxyType({"json_object": True})
    wanted = "just one of json, json_object, regex, choice (a list of strings) and grammar"
    raise _refusal(name, wanted, value)


@attrs.frozen(kw_only=True)
class Sampling:
    """Fields carry the HTTP API's names. Where one is None, the checkpoint's default applies."""

    max_tokens: int | None = _integer(None, 0)  # None: the rest of the context
    min_tokens: int = _integer(0, 0)
    temperature: float | None = _number(None, 0, 1e6)
    top_k: int | None = _integer(None, -1)  # 0 and -1: no filter
    top_p: float | None = _number(None, 0, 1)
    min_p: float | None = _number(None, 0, 1)
    presence_penalty: float = _number(0.0, -2, 2)
    frequency_penalty: float = _number(0.0, -2, 2)
    repetition_penalty: float | None = _number(None, 0, 1e6, above=True)
    logit_bias: Mapping[int, float] = attrs.field(default=None, converter=_logit_bias, hash=False)
    allowed_token_ids: tuple[int, ...] = attrs.field(default=None, converter=_allowed_token_ids)
    bad_words: tuple[str, ...] = attrs.field(default=None, converter=_bad_words)
    seed: int | None = _integer(None, INT64_MIN)
    stop: tuple[str, ...] = attrs.field(default=None, converter=_stop_strings)
    stop_token_ids: tuple[int, ...] = attrs.field(default=None, converter=_stop_token_ids)
    ignore_eos: bool = _switch(False)
    include_stop_str_in_output: bool = _switch(False)
    skip_special_tokens: bool = _switch(True)
    logprobs: int | None = _integer(None, 0, MAX_LOGPROBS)
    prompt_logprobs: int | None = _integer(None, 0, MAX_LOGPROBS)
    # {"json": schema}, {"json_object": True}, {"regex": ...}, {"choice": [...]} or {"grammar": ...}
    # With "strict": True, a schema is refused if any of its keywords cannot be enforced.
    # A pydantic class stands for its schema, alone or as the value of "json".
    structured_outputs: Mapping[str, Any] | None = attrs.field(
        default=None, converter=_structured_outputs, hash=False
    )
    thinking_token_budget: int | None = _integer(None, 0)  # then the reasoning is closed
    truncate_prompt_tokens: int | None = _integer(None, -1)  # -1: leave room for max_tokens
    truncation_side: str = _field(
        "left", must_be("left or right", in_(("left", "right")), refusal=_refusal)
    )
    priority: int = _integer(0, INT64_MIN)  # lower goes first, and preempts
    cache_salt: str | None = _text(MAX_SALT_LENGTH)

    def __attrs_post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise _refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        # By its keywords: a read-only mapping cannot be pickled, and later versions may add fields.
        keywords: dict[str, Any] = {
            name: dict(value) if isinstance(value, MappingProxyType) else value
            for name, value in attrs.asdict(self, recurse=False).items()
        }
        return partial(type(self), **keywords), ()
