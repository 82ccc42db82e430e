"""Finds what a JSON Schema's `$ref`s point to."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

Schema = dict[str, Any]
Path = tuple[str, ...]  # from the root, as the steps of a JSON Pointer

MAX_POINTER = 160  # characters, in a message or a header

_BASE = "http://schema.invalid/"  # never fetched: `urljoin` needs a scheme that it knows
_DATA = {"const", "enum", "default", "examples"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}


class Malformed(ValueError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{pointer(path)} {problem}")


def pointer(path: Path) -> str:
    """A long one loses its middle, since its end names the keyword."""
    half = MAX_POINTER // 2
    steps = (step if len(step) <= MAX_POINTER else step[:half] + step[-half:] for step in path)
    text = "/".join(["#", *(step.replace("~", "~0").replace("/", "~1") for step in steps)])
    return text if len(text) <= MAX_POINTER else f"{text[: half - 3]}...{text[-half:]}"


class References:
    """The resources and anchors of one document."""

    def __init__(self, root: Any) -> None:
        self._named: dict[str, tuple[Any, Path]] = {_BASE: (root, ())}
        self._bases: dict[int, str] = {}  # by the id of a schema that has a `$ref`
        self._index(root, (), _BASE)

    def follow(self, schema: Schema, path: Path) -> tuple[Any, Path]:
        """The target of the schema's `$ref`, and where it is."""
        try:
            base, reference = self._bases.get(id(schema), _BASE), schema["$ref"]
            resource, fragment = urldefrag(_joined(base, reference))
            if fragment and not fragment.startswith("/"):
                return self._named[f"{resource}#{fragment}"]
            target, found = self._named[resource]
            for escaped in unquote(fragment).split("/")[1:]:
                step = escaped.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
                found = (*found, step)
            return target, found
        except (LookupError, TypeError, ValueError, AttributeError):
            raise Malformed((*path, "$ref"), "points to nothing inside the schema") from None

    def _index(self, schema: Any, path: Path, base: str) -> None:
        if not isinstance(schema, dict):
            return
        if isinstance(name := schema.get("$id", schema.get("id")), str):
            base, anchor = urldefrag(_joined(base, name))
            self._named.setdefault(f"{base}#{anchor}" if anchor else base, (schema, path))
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(anchor := schema.get(keyword, 0), str):
                self._named[f"{base}#{anchor}"] = schema, path
        if "$ref" in schema:
            self._bases[id(schema)] = base
        for child, where in _children(schema, path):
            self._index(child, where, base)


def _joined(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _children(schema: Schema, path: Path) -> Iterator[tuple[Any, Path]]:
    for keyword, value in schema.items():
        if keyword in _DATA:
            continue
        if isinstance(value, list):
            yield from ((each, (*path, keyword, str(i))) for i, each in enumerate(value))
        elif isinstance(value, dict) and keyword in _BY_NAME:
            yield from ((each, (*path, keyword, name)) for name, each in value.items())
        else:
            yield value, (*path, keyword)
