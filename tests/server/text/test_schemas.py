"""What a schema's grammar allows, and what it admits that it does not enforce."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from triolet.server.text.grammar.parts import schema_part
from triolet.server.text.grammar.relaxing import relax
from triolet.server.text.grammar.worker import _problem_of

BYTES = LLTokenizer("byte")
AHEAD = "^(?=.*[0-9]).+$"
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
A = {"type": "object", "properties": {"a": WHOLE}, "required": ["a"]}
B = {"type": "object", "properties": {"b": WHOLE}, "required": ["b"]}
AB, ABC = {"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}


def allows(schema, value):
    grammar = json.dumps({"grammars": [schema_part(json.dumps(schema))]})
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error()
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


def check(given, allowed, refused, lost=()):
    schema, relaxed = relax(given, False, _problem_of)
    assert sorted(relaxed) == sorted(f"#/{each}" for each in lost)
    assert [value for value in allowed if not allows(schema, value)] == []
    assert [value for value in refused if allows(schema, value)] == []
    if lost:
        with pytest.raises(ValueError, match=re.escape(relaxed[0])):
            relax(given, True, _problem_of)
    else:
        assert relax(given, True, _problem_of) == (schema, [])


class Colour(enum.Enum):
    RED = "red"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("kind", "good", "bad", "lost"),
    [
        (bytes, "ab", 1, None),
        (decimal.Decimal, "1.5", [], None),
        (datetime.date, "2020-01-31", "soon", None),
        (datetime.timedelta, "P1D", "long", None),
        (uuid.UUID, str(uuid.UUID(int=1)), "1", None),
        (pathlib.Path, "/a", 1, None),
        (re.Pattern, "a+", 1, None),
        (ipaddress.IPv4Network, "10.0.0.0/8", 1, None),
        (pydantic.SecretStr, "a", 1, None),
        (pydantic.HttpUrl, "http://a.example/", "a b", None),
        (tuple[int, str], [1, "a"], [1, 2], None),
        (dict[str, int], {"any": 1}, {"any": "a"}, None),
        (dict[Colour, int], {"red": 1}, {"blue": 1}, None),
        (dict[pydantic.constr(max_length=2), int], {"ab": 1}, {"abc": 1}, None),
        (set[int], [1, 2], ["a"], "uniqueItems"),
        (pydantic.constr(pattern=r"a\b", max_length=2), "a", "a a", "pattern"),
        (Leaf | None, {"kind": "leaf"}, {"kind": "leaf", "x": 1}, None),
        (Branch, {"kind": "branch", "child": {"kind": "leaf"}}, {"kind": "branch"}, None),
    ],
)
def test_pydantics_field_types(kind, good, bad, lost):
    model = pydantic.create_model("Model", v=(kind, ...))
    model.model_validate({"v": good})
    lost = [f"properties/v/{lost}"] if lost else []
    check(model.model_json_schema(), [{"v": good}], [{"v": bad}, {"v": good, "w": 1}], lost)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (TEXT | {"format": "cuid", "pattern": "^c"}, ["ca"], ["a"]),
        (TEXT | {"uniqueItems": True, "x-guidance": 1}, ["a"], [1]),
        ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [1]),
        ({"not": {"type": ["null", "number"]}}, ["a"], [None, 1, 1.5]),
        ({"propertyNames": TEXT, "additionalProperties": WHOLE}, [AB], [{"a": "a"}]),
        ({"propertyNames": {"pattern": "^[ab]$"}}, [AB], [ABC]),
        ({"items": [TEXT], "additionalItems": WHOLE}, [["a", 1]], [["a", "a"], [1]]),
        ({"prefixItems": [TEXT], "unevaluatedItems": False}, [["a"]], [["a", 1]]),
        (WHOLE | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        ({"oneOf": [{"const": 1}, {"const": 2}]}, [1, 2], [3]),
        ({"oneOf": [TEXT, WHOLE], "anyOf": [WHOLE, {"type": "null"}]}, [1], ["a", None]),
        ({"properties": {"a": WHOLE, "b": {"$ref": "#/properties/a"}}}, [AB], [{"b": "b"}]),
        ({"$ref": "#n", "$defs": {"x": WHOLE | {"$anchor": "n"}}}, [1], ["a"]),
        ({"$ref": "n.json", "$defs": {"x": WHOLE | {"$id": "n.json"}}}, [1], ["a"]),
        ({"$ref": "#/$defs/a~1%20", "$defs": {"a/ ": WHOLE, "unused": {"not": A}}}, [1], ["a"]),
        ({"properties": {"not": WHOLE, "pattern": TEXT}}, [{"not": 1}], [{"pattern": 1}]),
        ({"const": {"pattern": AHEAD, "not": 1}}, [{"pattern": AHEAD, "not": 1}], [{}]),
    ],
)
def test_what_can_be_said_in_other_words_is_enforced(schema, allowed, refused):
    check(schema, allowed, refused)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused", "lost"),
    [
        (TEXT | {"pattern": AHEAD, "maxLength": 2}, ["a1"], ["a12"], ["pattern"]),
        ({"type": "number", "minimum": 0, "maximum": 1.7e308}, [5], [-1], ["maximum"]),
        (TEXT | {"format": "time", "pattern": "^10:00$"}, ["10:00"], ["a"], ["format"]),
        (TEXT | {"not": {"pattern": AHEAD}}, ["a"], [1], ["not"]),
        ({"type": "number", "not": WHOLE}, [1.5], ["a"], ["not"]),
        ({"oneOf": [TEXT, TEXT | {"minLength": 2}]}, ["a"], [1], ["oneOf"]),
        ({"oneOf": [{"const": 1}, {"const": 1.0}, {"const": 2}]}, [2], [3], ["oneOf"]),
        # Closed, the branches would seem to exclude each other.
        ({"oneOf": [A, B | {"required": []}]}, [{"b": 1}], [AB], ["oneOf"]),
        ({"$ref": "#/not/not", "not": {"not": WHOLE}}, [1], ["a"], ["not"]),
        (A | {"if": A, "then": B}, [AB], [ABC], ["if"]),
        (
            {"properties": {"a": WHOLE, "b": WHOLE}, "minProperties": 2},
            [AB],
            [ABC],
            ["minProperties"],
        ),
        (
            {"items": {"$ref": "#/$defs/x"}, "$defs": {"x": TEXT | {"pattern": AHEAD}}},
            [["1"]],
            [[1]],
            ["$defs/x/pattern"],
        ),
        (
            {"patternProperties": {"^a": TEXT, "^(?!a)": WHOLE}, "additionalProperties": False},
            [{"a": "a", "b": 1}],
            [{"a": 1}, {"b": "b"}],
            ["patternProperties/^(?!a)", "additionalProperties"],
        ),
        (
            {"patternProperties": {"^a": WHOLE, "b$": WHOLE}},
            [{"ab": 1, "b": 1, "c": "c"}],
            [{"a": "a"}],
            ["patternProperties/b$"],
        ),
    ],
)
def test_only_the_keyword_that_cannot_be_held_is_relaxed(schema, allowed, refused, lost):
    assert all(map(jsonschema.Draft202012Validator(schema).is_valid, allowed))
    check(schema, allowed, refused, lost)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"items": {"properties": {"x": A}}}, [[{"x": {"a": 1}}]], [[{"x": AB}], [{"y": 1}]]),
        ({"anyOf": [A, B]}, [{"a": 1}, {"b": 1}], [AB]),
        ({"allOf": [A, B]}, [AB], [ABC]),
        ({"$ref": "#/$defs/a", "$defs": {"a": A}} | B, [AB], [ABC]),
        (A | {"anyOf": [B, {"required": ["a"]}]}, [AB, {"a": 1}], [ABC]),
        ({"allOf": [{"properties": {"x": A}}, {"properties": {"x": B}}]}, [{"x": AB}], [{"y": 1}]),
        ({"allOf": [{"items": A}, {"items": B}]}, [[AB]], [[{"a": 1}]]),
        ({"allOf": [{"properties": {"x": A}}, B]}, [{"b": 1}], [{"x": AB, "b": 1}]),
        (
            {"prefixItems": [{"$ref": "#/$defs/a"}, {"allOf": [{"$ref": "#/$defs/a"}, B]}]}
            | {"$defs": {"a": A}},
            [[{"a": 1}, AB]],
            [[AB, AB]],
        ),
        (A | {"patternProperties": {"^b": WHOLE}}, [AB], [ABC]),
        (A | {"required": ["a", "b"]}, [AB, ABC], []),
        (A | {"minProperties": 2}, [AB], [{"a": 1}]),
        (A | {"additionalProperties": True}, [AB], []),
        (A | {"enum": [AB]}, [AB], []),
        ({"type": "object", "properties": {}}, [AB], []),
    ],
)
def test_objects_are_closed_unless_they_need_other_keys(schema, allowed, refused):
    check(schema, allowed, refused)


def test_a_circular_reference_with_siblings_is_held_or_reported():
    schema = A | {"properties": {"a": WHOLE, "b": {"$ref": "#", "required": ["a"]}}}
    schema, relaxed = relax(schema, False, _problem_of)
    assert allows(schema, {"a": 1, "b": {"a": 2}})
    assert not allows(schema, {"a": 1, "b": {}})
    assert allows(schema, {"a": 1, "b": {"a": "a"}}) == ("#/properties/b/$ref" in relaxed)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "text"}}}, "#/properties/a/type must be"),
        ({"items": {"$ref": "#/$defs/none"}}, "#/items/$ref points to nothing"),
        ({"$ref": "other.json"}, "#/$ref points to nothing"),
        ({"anyOf": [1]}, "#/anyOf/0 must be a schema"),
        ({"maxLength": -1}, "#/maxLength must be a whole number"),
        (WHOLE | {"minimum": 2, "maximum": 1}, "Unsatisfiable"),
    ],
)
def test_a_mistake_is_named_and_not_relaxed_away(schema, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        relax(schema, False, _problem_of)
