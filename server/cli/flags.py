"""Command-line flags made from attrs classes, so that each option is defined once."""

import json
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import attrs
import click

JSON = "JSON"  # what --help shows for the value of a flag that takes an object

Options = TypeVar("Options", bound=attrs.AttrsInstance)
Command = TypeVar("Command", bound=Callable[..., Any])


def flags_of(
    *classes: type[attrs.AttrsInstance], without: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """Give a command one flag for each field. Get the instances back with `options_from`."""

    def decorate(command: Command) -> Command:
        for cls in reversed(classes):
            hints = typing.get_type_hints(cls)
            for field in reversed(attrs.fields(cls)):
                if field.name not in without:
                    command = _flag(field, hints[field.name])(command)
        return command

    return decorate


def options_from(cls: type[Options], values: Mapping[str, Any]) -> Options:
    """Build `cls` from the flags that were given. A bad value is a usage error."""
    names = [field.name for field in attrs.fields(cls)]
    try:
        return cls(**{name: values[name] for name in names if values.get(name) is not None})
    except ValueError as error:
        message = re.sub(rf"^({'|'.join(names)})\b", lambda found: _name(found[0]), str(error))
        raise _BadValue(message) from error


class _BadValue(click.ClickException):
    exit_code = click.UsageError.exit_code


def _name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def _one_or_several(_: object, __: object, given: tuple[str, ...]) -> str | tuple[str, ...] | None:
    return given[0] if len(given) == 1 else given or None


def _merged(_: object, __: object, given: tuple[str, ...]) -> str | None:
    """Several JSON objects as one. Anything else is passed on, for its field to refuse."""
    merged: dict[str, Any] = {}
    for text in given:
        try:
            merged |= {**json.loads(text)}
        except (TypeError, ValueError, RecursionError):
            return text
    return json.dumps(merged) if given else None


def _flag(field: "attrs.Attribute[Any]", hint: Any) -> Callable[[Command], Command]:
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    members = typing.get_args(hint) if is_union else (hint,)
    hint = next(member for member in members if member is not types.NoneType)
    name, help = _name(field.name), field.metadata["help"]
    # A flag that can hold several values may repeat, and then loses none of them.
    kinds: set[object] = set(map(typing.get_origin, members))
    if kinds & {tuple, Sequence}:
        return click.option(name, multiple=True, callback=_one_or_several, help=help)
    if Mapping in kinds:
        return click.option(name, multiple=True, callback=_merged, metavar=JSON, help=help)
    if hint is bool:
        default = "on" if field.default else "off"
        names = f"{name}/--no-{name[2:]}"
        return click.option(names, default=None, help=f"{help} Default: {default}.")
    if isinstance(field.default, int | float | str):
        shown = f"{field.default:g}" if isinstance(field.default, float) else field.default
        help = f"{help} Default: {shown}."
    kind = hint if hint in (int, float) else str  # a field's converter parses anything richer
    if typing.get_origin(hint) is Literal:
        return click.option(name, type=click.Choice(typing.get_args(hint)), help=help)
    return click.option(name, type=kind, help=help)
