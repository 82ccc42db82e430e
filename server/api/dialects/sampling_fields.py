"""The part of a body that is the same in every dialect: most fields of `Sampling`."""

from typing import Any, get_type_hints

import attrs

from triolet.server.common.sampling import Sampling

# Each dialect has its own name or shape for these.
_NOT_SHARED = ("max_tokens", "logprobs", "prompt_logprobs", "logit_bias", "structured_outputs")
_TYPES: dict[str, Any] = get_type_hints(Sampling) | {
    "stop": str | list[str],
    "stop_token_ids": list[int],
    "allowed_token_ids": list[int],
    "bad_words": list[str],
}
_FIELDS = {
    field.name: attrs.field(default=None, type=_TYPES[field.name] | None)
    for field in attrs.fields(Sampling)
    if field.name not in _NOT_SHARED
}


@attrs.frozen(kw_only=True, these=_FIELDS)
class SamplingFields:
    """Their JSON types are checked here, and their ranges by `Sampling`."""


def sampling_of(fields: SamplingFields, **others: Any) -> Sampling:
    """`others` come first, where they are not None."""
    given = [*((name, getattr(fields, name)) for name in _FIELDS), *others.items()]
    return Sampling(**{name: value for name, value in given if value is not None})
