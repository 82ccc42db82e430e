"""attrs' validators, with messages that say what a field must be. For options and `Sampling`."""

import math
from collections.abc import Callable
from typing import Any, get_args

import attrs
from attrs.validators import and_, ge, gt, in_, instance_of, le, not_

Validator = Callable[[Any, "attrs.Attribute[Any]", Any], None]
Refusal = Callable[[str, str, object], Exception]
"""Makes the error from the field's name, what it must be, and what it is."""

NOT_BOOL = not_(instance_of(bool))


def option(default: Any, help: str, validator: Validator | None = None) -> Any:
    """A field that is both a keyword and a flag. A default of None stays allowed."""
    if validator is not None and default is None:
        validator = attrs.validators.optional(validator)
    return attrs.field(default=default, validator=validator, metadata={"help": help})


def _value_error(name: str, wanted: str, value: object) -> Exception:
    return ValueError(f"{name} must be {wanted}, not {value!r}")


def must_be(wanted: str, *validators: Any, refusal: Refusal = _value_error) -> Validator:
    every = and_(*validators)

    def validate(instance: object, field: "attrs.Attribute[Any]", value: object) -> None:
        try:
            every(instance, field, value)
        except (TypeError, ValueError):
            raise refusal(field.name, wanted, value) from None

    return validate


def integer(low: int, high: float = math.inf, refusal: Refusal = _value_error) -> Validator:
    bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
    checks = instance_of(int), NOT_BOOL, ge(low), le(high)
    return must_be(f"an integer {bounds}", *checks, refusal=refusal)


def one_of(choices: Any) -> Validator:
    return must_be(f"one of {', '.join(get_args(choices))}", in_(get_args(choices)))


def positive(highest: float = math.inf) -> Validator:
    limit = "" if highest == math.inf else f" and at most {highest}"
    return must_be(f"a number above 0{limit}", instance_of((int, float)), gt(0), le(highest))


not_negative = must_be("a number of 0 or more", instance_of((int, float)), ge(0))
