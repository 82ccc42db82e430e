"""What JSON Schema's keywords apply to, and the forms that their values take."""

from typing import Any

from triolet.server.text.grammar.references import Malformed, Path, Schema

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
APPLICATORS = ("const", "enum", "allOf", "anyOf", "oneOf", "$ref")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# llguidance has none of these. Some of their uses can be said with keywords that it has.
UNSUPPORTED = (
    *("not", "if", "$dynamicRef", "$recursiveRef", "uniqueItems", "contains", "unevaluatedItems"),
    *("propertyNames", "unevaluatedProperties"),
    *("dependentRequired", "dependentSchemas", "dependencies"),
)

_OF_TYPE = {
    "integer": BOUNDS,
    "number": BOUNDS,
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": (
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems"),
        *("uniqueItems", "contains", "minContains", "maxContains"),
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
        *("required", "minProperties", "maxProperties", "propertyNames"),
        *("dependentRequired", "dependentSchemas", "dependencies"),
    ),
}
_OF_ANY_TYPE = {"type", "not", "if", "then", "else", "$dynamicRef", "$recursiveRef", *APPLICATORS}
_FORMS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("properties", "patternProperties"), (dict, "an object")),
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf", "prefixItems"), (list, "a list")),
    **dict.fromkeys((*BOUNDS, *COUNTS), (int | float, "a number")),
    **dict.fromkeys(("pattern", "format", "$ref"), (str, "a string")),
    "required": (list, "a list"),
}


def types_of(schema: Schema) -> list[Any]:
    given = schema.get("type", list(TYPES))
    return given if isinstance(given, list) else [given]


def constraints_of(schema: Any, path: Path) -> Schema:
    """A checked copy in the words of draft 2020-12, with only the keywords that constrain."""
    if not isinstance(schema, dict):
        raise Malformed(path, "must be a schema: an object, true or false")
    if not all(name in TYPES for name in types_of(schema)):
        raise Malformed((*path, "type"), f"must be one or more of {', '.join(TYPES)}")
    relevant = _OF_ANY_TYPE.union(*(_OF_TYPE.get(name, ()) for name in types_of(schema)))
    kept = {keyword: value for keyword, value in schema.items() if keyword in relevant}
    for keyword, value in kept.items():
        if keyword in _FORMS and not isinstance(value, _FORMS[keyword][0]):
            raise Malformed((*path, keyword), f"must be {_FORMS[keyword][1]}")
        if keyword in COUNTS:
            if value < 0 or value != int(value):
                raise Malformed((*path, keyword), "must be a whole number")
            kept[keyword] = int(value)
    if not all(isinstance(key, str) for key in kept.get("required", ())):
        raise Malformed((*path, "required"), "must be a list of strings")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(kept.get(exclusive), bool) and kept.pop(exclusive) and bound in kept:
            kept[exclusive] = kept.pop(bound)  # draft 4
    return kept


def says_nothing(keyword: str, schema: Schema) -> bool:
    """Whether every value satisfies this use of an unsupported keyword."""
    value = schema[keyword]
    match keyword:
        case "not":
            return value is False
        case "if":
            return not schema.keys() & {"then", "else"}
        case "uniqueItems":
            return not value or schema.get("maxItems", 2) < 2
        case "contains":
            return schema.get("minContains") == 0 and "maxContains" not in schema
        case "unevaluatedProperties" if "additionalProperties" in schema:
            return True
        case "unevaluatedItems" if isinstance(schema.get("items"), dict | bool):
            return True
    return value is True or value == {}
