"""How long a context a module can be given, with every answer still transformers' own."""

from collections.abc import Iterator
from typing import Any

from triolet.model.errors import LoadError

UNSTATED_CONTEXT = 2048
_STATED = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length")


def choose_context(config: Any, asked: int | None) -> tuple[int, str | None]:
    """The context, and the reason if it is not the one that the model states."""
    lengths = (getattr(config, name, None) for name in _STATED)
    stated = next((each for each in lengths if isinstance(each, int) and each > 0), None)
    if stated is not None:
        stated = max([stated, *_scaled_lengths(config, stated)])
    limit, reason = min(_limits(config), default=(None, None))
    if limit is None or (stated is not None and stated <= limit):
        limit, reason = stated, None
    if limit is None:
        unstated = "config.json states none; --max-model-len sets another"
        return (UNSTATED_CONTEXT, unstated) if asked is None else (asked, None)
    if asked is not None and asked > limit:
        cause = f"{limit}, since {reason}" if reason else f"the model's {limit}"
        raise LoadError(f"--max-model-len {asked} exceeds {cause}")
    return (limit, reason) if asked is None else (asked, None)


def _ropes(config: Any) -> list[dict[str, Any]]:
    """There is one set of parameters, or a set for each kind of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [parameters, *(each for each in parameters.values() if isinstance(each, dict))]


def _scaled_lengths(config: Any, stated: int) -> Iterator[int]:
    """Many configs add a scaling, and leave max_position_embeddings as it was."""
    for rope in _ropes(config):
        if rope.get("rope_type") in ("linear", "yarn", "dynamic"):
            original = rope.get("original_max_position_embeddings") or stated
            yield int(original * (rope.get("factor") or 1))


def _limits(config: Any) -> Iterator[tuple[int, str]]:
    for rope in _ropes(config):
        kind = rope.get("rope_type") or ""
        reason = f"{kind} RoPE changes the angles of cached keys past that"
        if kind == "longrope":
            yield rope["original_max_position_embeddings"], reason
        elif "dynamic" in kind:
            yield config.max_position_embeddings, reason
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        yield config.attention_chunk_size, "it attends in chunks past that"
