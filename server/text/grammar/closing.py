"""Decides which objects may have only the keys that their schema lists.

Unless told otherwise a schema allows any other key, and a small model invents some until it is cut
off. But several schemas may describe one value, as under `allOf`. None of them can be closed
alone, since it would forbid the keys of the others.
"""

from collections import Counter
from typing import Any

import attrs

from triolet.server.text.grammar.references import Path, References, Schema

_BRANCHES = ("allOf", "anyOf", "oneOf")
_DEPENDENT = ("dependentRequired", "dependentSchemas", "dependencies")
_OTHER_KEYS = {"additionalProperties", "unevaluatedProperties", "propertyNames"}
_ITEMS = {"items", "prefixItems", "contains", "unevaluatedItems"}
_WHOLE = {"const", "enum", "$dynamicRef", "$recursiveRef"}
_STRUCTURE = {
    *("properties", "patternProperties", "required", "minProperties", "if", *_DEPENDENT),
    *(_OTHER_KEYS | _ITEMS | _WHOLE),
}


@attrs.frozen
class Overlap:
    """The parts of a value that more than one schema describes."""

    everything: bool = False
    items: bool = False
    keys: frozenset[str] = frozenset()

    def of_key(self, key: str | None) -> "Overlap | None":
        """None stands for the keys that are not listed."""
        return EVERYTHING if self.everything or key in self.keys else None

    def of_items(self) -> "Overlap | None":
        return EVERYTHING if self.everything or self.items else None


EVERYTHING = Overlap(everything=True)


def only_delegates(schema: Schema) -> bool:
    """Whether it leaves the value's shape to one other schema, or to one of several."""
    others = len(_a(list, schema.get("allOf"))) + len(schema.keys() & {"anyOf", "oneOf", "$ref"})
    return others <= 1 and not schema.keys() & _STRUCTURE


def family_of(schema: Schema, path: Path, references: References) -> list[Schema]:
    """It, and all the schemas that it may apply to the same value."""
    found: dict[int, Schema] = {}
    pending: list[tuple[Any, Path]] = [(schema, path)]
    while pending:
        member, path = pending.pop()
        if not isinstance(member, dict) or id(member) in found:
            continue
        found[id(member)] = member
        if "$ref" in member:
            pending.append(references.follow(member, path))
        for keyword in _BRANCHES:
            branches = enumerate(_a(list, member.get(keyword)))
            pending += [(each, (*path, keyword, str(index))) for index, each in branches]
        for keyword in _DEPENDENT:
            dependents = _a(dict, member.get(keyword)).items()
            pending += [(each, (*path, keyword, key)) for key, each in dependents]
        pending += [(member[k], (*path, k)) for k in ("if", "then", "else") if k in member]
    return list(found.values())


def overlap_of(family: list[Schema]) -> Overlap:
    listed = Counter(key for member in family for key in _a(dict, member.get("properties")))
    patterns = sum(len(_a(dict, member.get("patternProperties"))) for member in family)
    others = any(isinstance(member.get(k), dict) for member in family for k in _OTHER_KEYS)
    whole = any(member.keys() & _WHOLE for member in family)
    arrays = sum(bool(member.keys() & _ITEMS) + ("contains" in member) for member in family)
    return Overlap(
        everything=whole or patterns + bool(listed) > 1 or (others and len(family) > 1),
        items=arrays > 1,
        keys=frozenset(key for key, count in listed.items() if count > 1),
    )


def only_keys(family: list[Schema]) -> list[str]:
    """The keys to which the object can be closed. Empty if it must stay open."""
    listed = {key: None for member in family for key in _a(dict, member.get("properties"))}
    for member in family:
        needed = list(_a(list, member.get("required")))
        for keyword in _DEPENDENT:
            needed += [
                key for each in _a(dict, member.get(keyword)).values() for key in _a(list, each)
            ]
        least = member.get("minProperties")
        if (
            member.keys() & (_OTHER_KEYS | _WHOLE)
            or ("patternProperties" in member and member is not family[0])
            or not all(isinstance(key, str) and key in listed for key in needed)
            or (isinstance(least, int | float) and least > len(listed))
        ):
            return []
    return list(listed)


def _a(kind: type, value: Any) -> Any:
    """A value of the wrong kind is refused elsewhere, if it matters."""
    return value if isinstance(value, kind) else kind()
