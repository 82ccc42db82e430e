"""A GGUF file's rotary settings, as transformers' `rope_parameters`."""

import math
from typing import Any

from triolet.model.checkpoint.gguf.settings import Settings
from triolet.model.errors import LoadError

FREQUENCIES = "rope_freqs.weight"
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (FREQUENCIES, _SHORT, _LONG)


def read_rope(settings: Settings, width: int) -> dict[str, Any]:
    """`width` is how many elements of a head are rotated."""
    settings.ignore("rope.scaling.finetuned")
    settings.require("rope.scaling.type", "linear", "none", "yarn", "longrope")
    kind, context = settings.get("rope.scaling.type", "linear"), settings.count("context_length")
    original = settings.count("rope.scaling.original_context_length", 0, least=0) or context
    older = settings.number("rope.scale_linear", 0, may_be_zero=True)
    factor = settings.number("rope.scaling.factor", older, may_be_zero=True) or 1.0
    is_scaled = kind != "none" and factor != 1
    plain = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base", 10000)}
    tables = [name for name in ROPE_TENSORS if settings.stores(name)]
    if tables and (is_scaled or (FREQUENCIES in tables and len(tables) > 1)):
        raise LoadError(f"{tables[0]} is not supported together with another rotary scaling")
    if FREQUENCIES in tables:
        # Llama 3's settings are gone, and only the divisor of each frequency is left. LongRoPE
        # with one list for both lengths gives exactly those.
        return plain | _long_rope(settings, FREQUENCIES, FREQUENCIES, width, context)
    if tables or kind == "longrope":
        return plain | _long_rope(settings, _SHORT, _LONG, width, original)
    settings.require("rope.scaling.attn_factor", 1)
    if kind == "yarn":
        return plain | _yarn(settings, factor, original)
    return plain | ({"rope_type": "linear", "factor": factor} if is_scaled else {})


def read_local_rope(settings: Settings) -> dict[str, Any]:
    """Of Gemma's layers with a window, which are never scaled."""
    return {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 10000)}


def read_proportional_rope(settings: Settings, width: int) -> dict[str, Any]:
    """Gemma 4 rotates only its first pairs. The file stops the others with a huge divisor."""
    divisors = settings.factors(FREQUENCIES, width // 2)
    moving = divisors.count(1)
    if any(divisor < 1e20 for divisor in divisors[moving:]):
        raise LoadError(f"{FREQUENCIES} does more than stop the last frequencies")
    return {
        "rope_type": "proportional",
        "rope_theta": settings.number("rope.freq_base"),
        "partial_rotary_factor": share_of(2 * moving, width),
    }


def share_of(part: int, whole: int) -> float:
    """One that gives `part` back when the product is rounded down."""
    return part / whole if int(whole * (part / whole)) == part else (part + 0.5) / whole


def _long_rope(
    settings: Settings, short: str, long: str, width: int, original: int
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": settings.factors(short, width // 2),
        "long_factor": settings.factors(long, width // 2),
        "original_max_position_embeddings": original,
        "factor": settings.count("context_length") / original,
        "attention_factor": settings.number("rope.scaling.attn_factor", 1),
    }


def _yarn(settings: Settings, factor: float, original: int) -> dict[str, Any]:
    settings.require("rope.scaling.yarn_ext_factor", 1)
    parameters = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": settings.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": settings.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": settings.flag("rope.scaling.yarn_truncate", True),
    }
    if strength := settings.number("rope.scaling.yarn_log_multiplier", 0, may_be_zero=True):
        parameters |= {"mscale": 1.0, "mscale_all_dim": strength}
    # The converter puts either of two settings here. `attn_factor`, which transformers and
    # llama.cpp both ignore, shows itself by being the inverse of YaRN's own gain.
    gain = settings.number("rope.scaling.yarn_attn_factor", 0, may_be_zero=True)
    if gain and not math.isclose(gain * (1 + 0.1 * math.log(factor)), 1, rel_tol=1e-4):
        parameters["attention_factor"] = gain
    return parameters
