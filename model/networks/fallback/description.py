"""Reads config.json into a `ModuleDescription`, or says why transformers' module cannot run."""

from typing import Any

import attrs
import torch
from transformers import PreTrainedConfig

from triolet.model.errors import LoadError, one_line, unsupported
from triolet.model.networks.fallback.context import choose_context
from triolet.model.networks.fallback.modules import build_module, read_config
from triolet.model.networks.fallback.survey import Survey, survey
from triolet.model.quantization.formats import QuantizationFormat

_ATTENTION_LAYERS = {"attention", "chunked_attention", "full_attention", "sliding_attention"}


@attrs.frozen(kw_only=True)
class ModuleDescription:
    """A `ModelDescription` of a model that runs through transformers' module."""

    config: PreTrainedConfig
    class_name: str
    native_refusal: str | None  # why our own family of this name does not run it
    survey: Survey
    format: QuantizationFormat | None
    max_positions: int  # the context for which it was surveyed
    context_reason: str | None  # why that is not what the model states
    layer_parameters: int  # the packed ones
    table_parameters: int
    plain_parameters: int
    attention_cost: float

    @property
    def vocab_size(self) -> int:
        return self.survey.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.survey.hidden_size

    @property
    def overflows_float16(self) -> bool:
        return "gemma" in self.config.model_type


def cannot_run(model_type: object, cause: LoadError) -> str:
    return f"the architecture {model_type!r} cannot run through transformers: {cause}"


def describe_module(
    given: dict[str, Any],
    format: QuantizationFormat | None,
    max_model_len: int | None,
    native_refusal: str | None = None,
) -> ModuleDescription:
    config = read_config(given)
    try:
        text = config.get_text_config()
        if unknown := set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS:
            raise unsupported("layer_types", min(unknown))
        module = build_module(config, torch.float32)
        context, reason = choose_context(text, max_model_len)
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"its module cannot be built: {one_line(error)[:200]}") from error
    distinct = dict(module.named_parameters())  # of tied ones, the first
    found = survey(module, context)
    counts = dict.fromkeys(("layers", "tables", "plain", "unused"), 0)
    multiplied = 1
    for name, parameter in distinct.items():
        kind, size = found.roles[name], parameter.numel()
        if kind in ("plain", "unused"):
            counts[kind] += size
        else:
            counts["tables" if is_table(found, name, parameter.shape) else "layers"] += size
        if kind == "experts":
            multiplied += size // len(parameter) * found.chosen.get(name.rpartition(".")[0], 0)
        elif kind != "unused" and not is_table(found, name, parameter.shape):
            multiplied += size
    full = [call.attention for call in found.calls if call.attention.window is None]
    return ModuleDescription(
        config=config,
        class_name=type(module).__name__,
        native_refusal=native_refusal,
        survey=found,
        format=format,
        max_positions=context,
        context_reason=reason,
        layer_parameters=counts["layers"],
        table_parameters=counts["tables"],
        plain_parameters=counts["plain"],
        attention_cost=sum(2 * each.heads * each.head_size for each in full) / multiplied,
    )


def is_table(found: Survey, name: str, shape: tuple[int, ...]) -> bool:
    """An embedding, or the output layer."""
    is_head = found.roles[name] == "linear" and not name.startswith(f"{found.body}.")
    return found.roles[name] == "table" or (is_head and shape[0] >= found.vocab_size)
