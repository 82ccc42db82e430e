"""The sampling defaults and end tokens that a checkpoint's makers chose."""

from pathlib import Path

import attrs

from triolet.model.checkpoint.json_files import read_json
from triolet.model.errors import LoadError

_RANGES = {
    "temperature": (0, 1e6),
    "top_k": (-1, 2**63),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
}


@attrs.frozen(kw_only=True)
class GenerationDefaults:
    end_tokens: frozenset[int] = frozenset()
    temperature: float = 1.0
    top_k: int = attrs.field(default=0, converter=int)
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


def read_defaults(folder: Path, tokenizer_eos: int | None) -> GenerationDefaults:
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / "config.json"
    given = read_json(path)
    ends = given.get("eos_token_id")
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer_eos]
    if not all(end is None or isinstance(end, int) for end in ends):
        raise LoadError(f"eos_token_id in {path} must be a token id or a list of them")
    numbers = {name: given[name] for name in _RANGES if given.get(name) is not None}
    for name, value in numbers.items():
        low, high = _RANGES[name]
        if not isinstance(value, int | float) or not low <= value <= high:
            raise LoadError(f"{name} in {path} must be a number from {low:g} to {high:g}")
    end_tokens = frozenset(end for end in ends if end is not None and end >= 0)
    return GenerationDefaults(end_tokens=end_tokens, **numbers)
