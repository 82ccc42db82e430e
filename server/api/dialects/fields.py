"""Reads JSON objects into attrs classes. Nulls and unknown keys count as absent."""

from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn

from triolet.server.common.errors import RequestError
from triolet.server.common.sampling import INT64_MAX, INT64_MIN
from triolet.server.common.threads import check_cancelled, forget_locals

T = TypeVar("T")

JsonObject = dict[str, Any]

_NAMES: dict[type, str] = {
    bool: "true or false",
    int: "a 64-bit integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}


class _Mismatch(Exception):
    """Completes a sentence whose subject is the field."""


def alternatives(annotation: Any) -> list[Any]:
    options = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    return [option for option in options if option is not NoneType]


def _kinds(annotation: Any) -> list[Any]:
    return [get_origin(option) or option for option in alternatives(annotation)]


def _is_plain(annotation: Any) -> bool:
    return all(kind in _NAMES for kind in _kinds(annotation))


def _with_integers(value: Any) -> Any:
    """For token ids that were written as 9.0, in a list or a list of lists."""
    if type(value) is float and value.is_integer() and abs(value) <= INT64_MAX:
        return int(value)
    if type(value) is list and any(type(item) in (float, list) for item in value):
        check_cancelled()
        return [_with_integers(item) for item in value]
    return value


def _plain_hook(annotation: Any) -> Callable[[Any, Any], Any]:
    """Checks a value's own type, where cattrs would coerce it. Its contents are the reader's."""
    kinds = _kinds(annotation)
    wanted = f"must be {' or '.join(_NAMES[kind] for kind in kinds)}"
    may_hold_ids = any(option in (list[int], list[Any]) for option in alternatives(annotation))

    def structure(value: Any, _: Any) -> Any:
        if type(value) is list and may_hold_ids:
            return _with_integers(value)
        if type(value) is float and value.is_integer() and int in kinds:
            value = int(value)  # JSON has one kind of number
        if type(value) is int:
            if (int in kinds or float in kinds) and INT64_MIN <= value <= INT64_MAX:
                return value
        elif type(value) in kinds:
            return value
        raise _Mismatch(wanted)

    return structure


def _class_hook(cls: Any, converter: cattrs.Converter) -> Callable[[Any, Any], Any]:
    build = make_dict_structure_fn(cls, converter)
    names = [field.name for field in attrs.fields(cls)]

    def structure(value: Any, _: Any) -> Any:
        if not isinstance(value, dict):
            raise _Mismatch("must be an object")
        return build({name: value[name] for name in names if value.get(name) is not None}, cls)

    return structure


_converter = cattrs.Converter()
_converter.register_structure_hook_factory(attrs.has, _class_hook)
_converter.register_structure_hook_factory(_is_plain, _plain_hook)
for _kind in (bool, int, float, str):
    _converter.register_structure_hook(_kind, _plain_hook(_kind))


def read(cls: type[T], value: Any, path: str = "") -> T:
    check_cancelled()  # a body may hold a great many objects
    try:
        return _converter.structure(value, cls)
    except (_Mismatch, cattrs.ClassValidationError) as found:
        forget_locals(found)
        error: Exception = found
    while isinstance(error, cattrs.ClassValidationError):
        error, note = error.group_exceptions()[0][0]
        path = f"{path}.{note.name}" if path else note.name
    raise RequestError(f"{path} {'is required' if isinstance(error, KeyError) else error}.", path)


def unsupported(param: str, reason: str) -> RequestError:
    return RequestError(f"{param} is not supported: {reason}.", param, "unsupported_parameter")


@attrs.frozen
class Refused:
    """A field that has a meaning which cannot be honoured, unless it asks for nothing."""

    reason: str
    harmless: tuple[Any, ...] = ()


def refuse(body: JsonObject, fields: Mapping[str, Refused]) -> None:
    for name in body.keys() & fields.keys():
        harmless: tuple[Any, ...] = None, False, "", [], {}, *fields[name].harmless
        if body[name] is True or body[name] not in harmless:  # to Python, True is 1
            raise unsupported(name, fields[name].reason)
