"""Declares an option once, for both a keyword and a flag."""

import math
from collections.abc import Callable
from typing import Any, get_args

import attrs

Check = Callable[[Any, "attrs.Attribute[Any]", Any], None]


def option(default: Any, help: str, check: Check | None = None) -> Any:
    """An attrs field whose `help` the command line shows. A default of None stays allowed."""
    if check is not None and default is None:
        check = attrs.validators.optional(check)
    return attrs.field(default=default, validator=check, metadata={"help": help})


def one_of(choices: Any) -> Check:
    def check(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if value not in get_args(choices):
            allowed = ", ".join(get_args(choices))
            raise ValueError(f"{field.name} must be one of {allowed}, not {value!r}")

    return check


def at_least(lowest: int) -> Check:
    def check(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if isinstance(value, bool) or not isinstance(value, int) or value < lowest:
            raise ValueError(f"{field.name} must be an integer of {lowest} or more, not {value!r}")

    return check


def positive(highest: float = math.inf) -> Check:
    def check(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if not isinstance(value, int | float) or not 0 < value <= highest:
            limit = "" if highest == math.inf else f" and at most {highest}"
            raise ValueError(f"{field.name} must be a number above 0{limit}, not {value!r}")

    return check


def not_negative(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if not isinstance(value, int | float) or not value >= 0:
        raise ValueError(f"{field.name} must be a number of 0 or more, not {value!r}")
