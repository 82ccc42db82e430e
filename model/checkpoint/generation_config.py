"""The sampling defaults and end tokens that a checkpoint's makers chose."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from triolet.model.checkpoint.json_files import read_json
from triolet.model.errors import LoadError

_HONOURED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@attrs.frozen(kw_only=True)
class GenerationDefaults:
    """What applies where a request does not say."""

    end_tokens: frozenset[int] = frozenset()
    sampling: Mapping[str, Any] = attrs.field(factory=dict)  # fields of `Sampling`, unchecked


def read_defaults(folder: Path, tokenizer_eos: int | None) -> GenerationDefaults:
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / "config.json"
    given = read_json(path)
    ends = given.get("eos_token_id")
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer_eos]
    if not all(end is None or isinstance(end, int) for end in ends):
        raise LoadError(f"eos_token_id in {path} must be a token id or a list of them")
    sampling = {name: given[name] for name in _HONOURED if given.get(name) is not None}
    # Those who write these files spell numbers in every way that JSON has.
    sampling |= {name: int(value) for name, value in sampling.items() if isinstance(value, bool)}
    if isinstance(top_k := sampling.get("top_k"), int | float) and abs(top_k) <= 2**63:
        sampling["top_k"] = min(int(top_k), 2**63 - 1)
    end_tokens = frozenset(end for end in ends if end is not None and end >= 0)
    return GenerationDefaults(end_tokens=end_tokens, sampling=sampling)
