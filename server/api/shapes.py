"""Turns annotations, attrs classes and `Shape`s into JSON Schema, with a component for each class.

Wherever a schema may stand, so may any of those: `array(str | None, maxItems=3)`.
"""

from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import attrs

from triolet.server.api.dialects.fields import JsonObject

_NULL = {"type": "null"}
_PLAIN: dict[Any, JsonObject] = {
    Any: {},
    NoneType: _NULL,
    bool: {"type": "boolean"},
    int: {"type": "integer", "format": "int64"},
    float: {"type": "number"},
    str: {"type": "string"},
}


@attrs.frozen(eq=False)
class Shape:
    """An object with a name.

    It has every field of the classes that `read` it. `fields` says more of those, or adds others;
    an added one is optional if its name ends in "?".
    """

    name: str
    fields: Mapping[str, Any]
    read: tuple[type, ...] = ()
    null_is_absent: bool = False
    description: str = ""


def request(name: str, fields: Mapping[str, Any], *read: type, description: str = "") -> Shape:
    return Shape(name, fields, read, null_is_absent=True, description=description)


@attrs.frozen
class Also:
    """In `Shape.fields`: keywords to add to what a class says of its field."""

    keywords: JsonObject


def array(items: Any, **keywords: Any) -> JsonObject:
    return {"type": "array", "items": items, **keywords}


def mapping(values: Any, **keywords: Any) -> JsonObject:
    return {"type": "object", "additionalProperties": values, **keywords}


def either(*options: Any) -> JsonObject:
    return {"anyOf": list(options)}


def nullable(option: Any) -> JsonObject:
    return either(option, NoneType)


def enum(*values: str) -> JsonObject:
    return {"type": "string", "enum": list(values)}


def other_than(*values: str) -> JsonObject:
    return {"type": "string", "not": {"enum": list(values)}}


def integer(minimum: int, maximum: int | None = None) -> JsonObject:
    return _PLAIN[int] | {"minimum": minimum} | ({} if maximum is None else {"maximum": maximum})


def string(**keywords: Any) -> JsonObject:
    return _PLAIN[str] | keywords


class Components:
    """Makes schemas, and gathers the named ones that they refer to."""

    def __init__(self) -> None:
        self.schemas: dict[str, JsonObject] = {}
        self._sources: dict[str, Shape | type] = {}

    def schema(self, given: Any) -> JsonObject:
        if isinstance(given, dict):
            return self._written(given)
        if isinstance(given, Shape) or attrs.has(given):
            return self._reference(given)
        if isinstance(given, UnionType):
            return self._written(either(*get_args(given)))
        if get_origin(given) is list:
            return self._written(array(get_args(given)[0]))
        if get_origin(given) is dict:
            return self._written(mapping(get_args(given)[1]))
        return dict(_PLAIN[given])

    def _written(self, given: JsonObject) -> JsonObject:
        schema = dict(given)
        for key in given.keys() & {"items", "additionalProperties", "contentSchema"}:
            schema[key] = self.schema(given[key])
        if "properties" in given:
            schema["properties"] = {k: self.schema(v) for k, v in given["properties"].items()}
        if "anyOf" in given:
            schema["anyOf"] = []
            for option in map(self.schema, given["anyOf"]):
                inner = option["anyOf"] if option.keys() == {"anyOf"} else [option]
                schema["anyOf"] += [each for each in inner if each not in schema["anyOf"]]
        return schema

    def _reference(self, source: Shape | type) -> JsonObject:
        shape = source if isinstance(source, Shape) else request(source.__name__, {}, source)
        if self._sources.setdefault(shape.name, source) is not source:
            raise ValueError(f"two schemas are named {shape.name}")
        if shape.name not in self.schemas:
            self.schemas[shape.name] = self._object(shape)
        return {"$ref": f"#/components/schemas/{shape.name}"}

    def _object(self, shape: Shape) -> JsonObject:
        declared = {field.name: field for cls in shape.read for field in attrs.fields(cls)}
        fields = {name: field.type for name, field in declared.items()} | dict(shape.fields)
        properties, required = {}, []
        for key, given in fields.items():
            name, field = key.removesuffix("?"), declared.get(key)
            if isinstance(given, Also):
                given = self.schema(_without_none(declared[key].type)) | given.keywords
            if field.default is attrs.NOTHING if field else name == key:
                required.append(name)
            elif shape.null_is_absent and given is not Any:
                given = nullable(given)
            properties[name] = schema = self.schema(given)
            if field and type(field.default) in (bool, int, float, str):
                schema["default"] = field.default
            for option in schema.get("anyOf", ()):  # readers look for these beside the name
                schema |= {k: option.pop(k) for k in ("default", "description") if k in option}
        about = {"description": shape.description} if shape.description else {}
        return about | {"type": "object", "properties": properties, "required": required}


def _without_none(annotation: Any) -> Any:
    if not isinstance(annotation, UnionType):
        return annotation
    first, *rest = (option for option in get_args(annotation) if option is not NoneType)
    return either(first, *rest) if rest else first
