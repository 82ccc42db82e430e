"""Reads a YAML file as it was typed, with the line of each value.

YAML's own types are not applied: they would make `off` false, and the key 0123 the number 83.
No error quotes the file, which may hold keys.
"""

import json
import re
from contextlib import suppress
from typing import Any

import attrs
import click
import yaml

MAX_SIZE = 2**20  # bytes of the file, and characters of its values once aliases are followed
_VALUE_SIZE = 16  # what a value counts for, besides its text
_TAG = "tag:yaml.org,2002:"
_KINDS = ("str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map")


class ConfigError(click.ClickException):
    exit_code = click.UsageError.exit_code


@attrs.frozen
class Value:
    content: "str | list[Value] | dict[str, Value]" = attrs.field(repr=False)
    kind: str  # what YAML takes it for
    is_quoted: bool
    where: str  # the file, and the line of its key

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.where}: {problem}")

    @property
    def truth(self) -> bool | None:
        text = self.content.lower() if isinstance(self.content, str) else ""
        return yaml.SafeLoader.bool_values.get(text)

    def as_json(self) -> Any:
        if isinstance(self.content, dict):
            return {key: value.as_json() for key, value in self.content.items()}
        if isinstance(self.content, list):
            return [value.as_json() for value in self.content]
        if self.kind in ("bool", "null"):
            return self.truth
        if self.kind in ("int", "float") or not self.is_quoted:
            with suppress(ValueError):  # JSON's spelling first: to YAML, 1e-5 is a text
                return json.loads(self.content, parse_constant=str)
        if self.kind == "float":
            with suppress(ValueError):
                return float(self.content)
        return self.content


def read_yaml(path: str) -> Value | None:
    """None if the file has nothing but comments."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_SIZE + 1)
        if len(data) > MAX_SIZE:
            raise ConfigError(f"{path} has more than {MAX_SIZE} bytes")
        node = yaml.compose(data, yaml.SafeLoader)
        return None if node is None else _Reader(path).read(node, node)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply, or an alias holds itself") from None
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, (error.context, error.problem)))
        problem = re.sub(r"(alias|anchor|handle) '.*'", r"\1", problem)
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: this is not valid YAML: {problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not text in UTF-8, or has a control character") from None


def shown_key(key: str) -> str:
    """Only as far as it looks like one: with no space after its colon, it runs into its value."""
    return re.sub(r"(?s)[^-\w.].*", "...", key)[:60]


class _Reader:
    def __init__(self, path: str) -> None:
        self._path = path
        self._left = MAX_SIZE

    def read(self, node: yaml.Node, place: yaml.Node) -> Value:
        where = f"{self._path}, line {place.start_mark.line + 1}"
        self._left -= _VALUE_SIZE + len(node.value)
        if self._left < 0:
            counted = f"each value counts for {_VALUE_SIZE} more, and an alias for what it names"
            raise ConfigError(f"{self._path} holds too much: over {MAX_SIZE} characters; {counted}")
        if (kind := node.tag.removeprefix(_TAG)) not in _KINDS:
            raise ConfigError(f"{where}: tags are not supported; quote a value that starts with !")
        if isinstance(node, yaml.ScalarNode):
            return Value(node.value, kind, node.style is not None, where)
        if isinstance(node, yaml.SequenceNode):
            return Value([self.read(each, each) for each in node.value], "seq", False, where)
        return Value(self._mapping(node), "map", False, where)

    def _mapping(self, node: yaml.Node) -> dict[str, Value]:
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key_node, value_node in node.value:
            key, value = self.read(key_node, key_node), self.read(value_node, key_node)
            if key.kind == "merge":  # <<: *anchor
                for each in value.content if isinstance(value.content, list) else [value]:
                    if not isinstance(each.content, dict):
                        raise key.error("<< takes a mapping, or a list of them")
                    merged = each.content | merged
            elif not isinstance(key.content, str):
                raise key.error("a key must be a name")
            elif key.content in own:
                raise key.error(f"{shown_key(key.content)} is given twice")
            else:
                own[key.content] = value
        return merged | own
