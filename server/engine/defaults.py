"""The sampling defaults that an operator sets, between a request's own and the checkpoint's."""

import json
from collections.abc import Mapping
from typing import Any

import attrs

from triolet.model.checkpoint.generation_config import GenerationDefaults
from triolet.server.common.errors import RequestError, invalid
from triolet.server.common.sampling import Sampling, is_integer, shown

JsonOption = str | Mapping[str, Any] | None

# The fields of `Sampling` in which "not given" can be told from every value.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_LENGTHS = ("max_tokens", "max_new_tokens")


def json_object(given: JsonOption, name: str) -> dict[str, Any]:
    """The value of the option `name`, which is a mapping or its JSON."""
    try:
        found = json.loads(given) if isinstance(given, str) else {} if given is None else given
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} must be a JSON object, not {shown(given)}: {error}") from None
    if not isinstance(found, Mapping) or not all(isinstance(key, str) for key in found):
        raise ValueError(f"{name} must be a JSON object, not {shown(given)}")
    return dict(found)


@attrs.frozen
class GenerationOverrides:
    """What `override_generation_config` says."""

    sampling: Mapping[str, Any] = attrs.field(factory=dict)  # None drops the checkpoint's value
    max_tokens: int | None = None  # for a request that gives none
    max_new_tokens: int | None = None  # a limit on every request, as in vLLM

    @classmethod
    def read(cls, given: JsonOption, name: str) -> "GenerationOverrides":
        values = json_object(given, name)
        if unknown := [key for key in values if key not in _SAMPLING + _LENGTHS]:
            known = ", ".join(_SAMPLING + _LENGTHS)
            raise ValueError(f"{name} cannot set {shown(unknown[0])}; it takes {known}")
        lengths = {key: values.pop(key, None) for key in _LENGTHS}
        for key, length in lengths.items():
            if length is not None and not is_integer(length, 1):
                raise ValueError(
                    f"{name}: {key} must be an integer of 1 or more, not {shown(length)}"
                )
        try:
            Sampling(**values)
        except RequestError as error:
            raise ValueError(f"{name}: {error}") from None
        return cls(values, **lengths)

    def over(self, defaults: GenerationDefaults) -> GenerationDefaults:
        merged = {**defaults.sampling, **self.sampling}
        kept = {name: value for name, value in merged.items() if value is not None}
        return attrs.evolve(defaults, sampling=kept)

    def with_length(self, sampling: Sampling, max_model_len: int) -> Sampling:
        """A length that the context could not hold anyway changes nothing."""
        length = sampling.max_tokens
        if length is None and self.max_tokens is not None and self.max_tokens < max_model_len:
            length = max(self.max_tokens, sampling.min_tokens)
        if self.max_new_tokens is not None and self.max_new_tokens < max_model_len:
            if sampling.min_tokens > self.max_new_tokens:
                limit = f"{self.max_new_tokens}, the server's max_new_tokens"
                raise invalid("min_tokens", f"must be at most {limit}, not {sampling.min_tokens}")
            length = self.max_new_tokens if length is None else min(length, self.max_new_tokens)
        if length == sampling.max_tokens:
            return sampling
        return attrs.evolve(sampling, max_tokens=length)
