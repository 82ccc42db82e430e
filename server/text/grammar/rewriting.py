"""Rewrites a JSON Schema in the keywords that llguidance has.

A keyword that is left out only ever lets more values through. So `oneOf` becomes `anyOf`, nothing
under `not` or `if` is kept in part, and the keys of a lost pattern stay allowed.
"""

from collections.abc import Callable, Container
from typing import Any

from triolet.server.text.grammar.closing import (
    EVERYTHING,
    Overlap,
    family_of,
    only_delegates,
    only_keys,
    overlap_of,
)
from triolet.server.text.grammar.keywords import (
    APPLICATORS,
    BOUNDS,
    COUNTS,
    UNSUPPORTED,
    constraints_of,
    says_nothing,
    types_of,
)
from triolet.server.text.grammar.references import Path, References, Schema
from triolet.server.text.grammar.unions import is_disjoint

CLOSING = "(closing)"  # stands in a path for the `additionalProperties` that we add

Verdict = Callable[[Schema], str | None]  # why llguidance does not compile a schema, or None

_IN_PLACE = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas", "dependencies"}


def is_unsatisfiable(problem: str | None) -> bool:
    return problem is not None and problem.startswith("Unsatisfiable schema")


class Rewriting:
    """One pass over a schema, which leaves out the keywords at the paths in `without`."""

    def __init__(
        self,
        root: Any,
        references: References,
        verdict: Verdict,
        without: Container[Path] = (),
    ) -> None:
        self._references, self._verdict = references, verdict
        self._without = without
        self.relaxed: dict[Path, None] = {}
        self.doubtful: dict[Path, None] = {}  # kept, but may not compile beside the others
        self._names: dict[tuple[Path, Overlap | None], str] = {}
        self._pending: list[tuple[str, Any, Path, Overlap | None]] = []
        top = self._rewrite(root, (), None)
        definitions = {}
        while self._pending:
            name, target, path, overlap = self._pending.pop()
            definitions[name] = self._rewrite(target, path, overlap)
        self.schema: Schema = top if isinstance(top, dict) else {"allOf": [top]}
        if definitions:
            self.schema["$defs"] = definitions

    def _rewrite(self, given: Any, path: Path, overlap: Overlap | None) -> Schema | bool:
        """`overlap` is None unless a schema outside this one describes the same value."""
        if isinstance(given, bool):
            return given
        schema = constraints_of(given, path)
        keys: list[str] = []
        if overlap is None and not only_delegates(schema):
            family = family_of(given, path, self._references)
            overlap, keys = overlap_of(family), only_keys(family)
        for keyword in UNSUPPORTED:
            if keyword in schema and says_nothing(keyword, schema):
                del schema[keyword]
        own: Schema = {k: schema[k] for k in ("type", "required") if k in schema}
        if "not" in schema and (types := self._types_left(schema, path)) is not None:
            if not types:
                return False
            own["type"] = types
            del schema["not"]
        own |= self._scalars(schema, path)
        own |= self._array(schema, path, overlap or EVERYTHING)
        own |= self._object(schema, path, overlap or EVERYTHING)
        self.relaxed |= {(*path, k): None for k in UNSUPPORTED if k in schema}
        applied = self._applicators(given, schema, path, overlap)
        if keys and "object" in types_of(own) and self._keeps((*path, CLOSING)):
            listed = own.get("properties", {})
            own["properties"] = listed | {key: True for key in keys if key not in listed}
            own.setdefault("additionalProperties", False)
        # Keys are generated in the order in which llguidance meets them.
        first = next((k for k in schema if k == "properties" or k in applied), None)
        return own | applied if first == "properties" or "properties" not in own else applied | own

    def _keeps(self, path: Path) -> bool:
        if path not in self._without:
            self.doubtful[path] = None
        elif path[-1] != CLOSING:
            self.relaxed[path] = None
        return path not in self._without

    def _compiles(self, schema: Schema) -> bool:
        return (problem := self._verdict(schema)) is None or is_unsatisfiable(problem)

    def _reference(self, target: Any, path: Path, overlap: Overlap | None) -> str:
        """Every target gets a definition of its own, so it does not matter what else is lost."""
        if (path, overlap) not in self._names:
            self._names[path, overlap] = name = f"d{len(self._names)}"
            self._pending.append((name, target, path, overlap))
        return f"#/$defs/{self._names[path, overlap]}"

    def _applicators(
        self, given: Schema, schema: Schema, path: Path, overlap: Overlap | None
    ) -> Schema:
        applied: Schema = {}
        for keyword in (k for k in schema if k in APPLICATORS):
            value, where = schema[keyword], (*path, keyword)
            if keyword in ("const", "enum"):
                applied[keyword] = value
            elif keyword == "$ref":
                target, found = self._references.follow(given, path)
                if self._keeps(where):
                    applied[keyword] = self._reference(target, found, overlap)
            else:
                applied[keyword] = [
                    self._rewrite(each, (*where, str(index)), overlap)
                    for index, each in enumerate(value)
                ]
        if "oneOf" in applied:
            if not is_disjoint(given, path, self._references, self._compiles):
                self.relaxed[*path, "oneOf"] = None
            if "anyOf" in applied:
                applied["allOf"] = [*applied.get("allOf", ()), {"anyOf": applied["anyOf"]}]
            applied["anyOf"] = applied.pop("oneOf")
        return applied

    def _types_left(self, schema: Schema, path: Path) -> list[str] | None:
        """What `not` leaves, if it rules out whole types."""
        negated = {} if schema["not"] is True else constraints_of(schema["not"], (*path, "not"))
        banned = types_of(negated) + (["integer"] if "number" in types_of(negated) else [])
        left = [name for name in types_of(schema) if name not in banned]
        if negated.keys() - {"type"} or ("integer" in banned and "number" in left):
            return None
        return left

    def _scalars(self, schema: Schema, path: Path) -> Schema:
        kept: Schema = {}
        numeric = "number" if "number" in types_of(schema) else "integer"
        for keyword in (k for k in ("pattern", "format", *BOUNDS, *COUNTS) if k in schema):
            alone = {"type": numeric if keyword in BOUNDS else "string", keyword: schema[keyword]}
            if keyword not in COUNTS and not self._compiles(alone):
                if keyword != "format":  # one that is unknown is an annotation
                    self.relaxed[*path, keyword] = None
            elif keyword == "format" and "pattern" in kept and self._verdict(kept | alone):
                self.relaxed[*path, keyword] = None  # such as a `time` whose pattern has no zone
            elif self._keeps((*path, keyword)):
                kept[keyword] = schema[keyword]
        return kept

    def _array(self, schema: Schema, path: Path, overlap: Overlap) -> Schema:
        """Takes from `schema` the unsupported keywords that it enforces, as `_object` does."""
        first, rest = "prefixItems", "items"
        if isinstance(schema.get("items"), list):  # before draft 2020-12
            first, rest = "items", "additionalItems"
        if rest not in schema and not schema.keys() & {*_IN_PLACE, "contains"}:
            rest = "unevaluatedItems"
        inner = overlap.of_items()
        kept: Schema = {}
        if first in schema:
            kept["prefixItems"] = [
                self._rewrite(each, (*path, first, str(index)), inner)
                for index, each in enumerate(schema[first])
            ]
        if rest in schema:
            kept["items"] = self._rewrite(schema.pop(rest), (*path, rest), inner)
        return kept

    def _object(self, schema: Schema, path: Path, overlap: Overlap) -> Schema:
        rest, inner = "additionalProperties", overlap.of_key(None)
        if rest not in schema and not schema.keys() & _IN_PLACE:
            rest = "unevaluatedProperties"
        kept: Schema = {}
        if "properties" in schema:
            kept["properties"] = {
                key: self._rewrite(each, (*path, "properties", key), overlap.of_key(key))
                for key, each in schema["properties"].items()
            }
        others = schema.pop(rest, None)
        if "propertyNames" in schema and (named := self._named_keys(schema, path)) is not None:
            del schema["propertyNames"]
            if named:
                value: Schema | bool = others is not False
                if isinstance(others, dict):  # by reference: copies of copies would multiply
                    value = {"$ref": self._reference(others, (*path, rest), inner)}
                if "pattern" in named:
                    kept["patternProperties"] = {named["pattern"]: value}
                else:
                    listed = kept.get("properties", {})
                    kept["properties"] = {key: listed.get(key, value) for key in named["enum"]}
                return kept | {"additionalProperties": False}
        if others is not None:
            kept["additionalProperties"] = self._rewrite(others, (*path, rest), inner)
        lost = []
        for pattern, each in schema.get("patternProperties", {}).items():
            where = (*path, "patternProperties", pattern)
            value, held = self._rewrite(each, where, inner), kept.get("patternProperties", {})
            if self._are_patterns([*held, pattern]) and self._keeps(where):
                kept["patternProperties"] = held | {pattern: value}
            else:
                self.relaxed[where] = None
                lost.append(value)
        if lost:  # their keys now count as additional ones
            kept["additionalProperties"] = {
                "anyOf": [*lost, kept.get("additionalProperties", True)]
            }
            if others not in (None, True, {}):
                self.relaxed[*path, rest] = None
        return kept

    def _are_patterns(self, patterns: list[str]) -> bool:
        """llguidance takes them only if it can show that no key matches two."""
        return self._compiles(
            {"type": "object", "patternProperties": dict.fromkeys(patterns, True)}
        )

    def _named_keys(self, schema: Schema, path: Path) -> Schema | None:
        """`propertyNames` as an `enum`, a `pattern` or nothing. None if it cannot be enforced."""
        given, where = schema["propertyNames"], (*path, "propertyNames")
        names = {"enum": []} if given is False else constraints_of(given, where)
        if names.keys() - {"type"} == {"$ref"} and "string" in types_of(names):
            target, where = self._references.follow(given, where)
            if not isinstance(target, dict):
                return None
            names = constraints_of(target, where)
        if "string" not in types_of(names):
            names = {"enum": []}
        names.pop("type", None)
        if "format" in names and not self._compiles({"type": "string", "format": names["format"]}):
            del names["format"]
        if not names:
            return names
        if "patternProperties" in schema:
            return None
        if names.keys() in ({"enum"}, {"const"}):
            keys = names["enum"] if "enum" in names else [names["const"]]
            names = {"enum": [key for key in keys if isinstance(key, str)]}
        elif schema.get("properties"):
            return None
        elif names.keys() <= {"minLength", "maxLength"}:
            least, most = names.get("minLength", 0), names.get("maxLength", "")
            names = {"pattern": rf"^[\s\S]{{{least},{most}}}$"}
        if "enum" not in names and names.keys() != {"pattern"}:
            return None
        if len(names) > 1 or ("pattern" in names and not self._are_patterns([names["pattern"]])):
            return None
        return names if self._keeps((*path, "propertyNames")) else None
