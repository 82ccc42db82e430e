"""Reads config.json into a `ModuleDescription`, or says why transformers' module cannot run."""

from typing import Any

import attrs
import torch
from transformers import PreTrainedConfig

from triolet.model.errors import LoadError, one_line
from triolet.model.networks.fallback.calling import IMPLEMENTATION
from triolet.model.networks.fallback.context import choose_context
from triolet.model.networks.fallback.modules import build_module, read_config
from triolet.model.networks.fallback.survey import Survey, survey
from triolet.model.quantization.formats import QuantizationFormat

_ATTENTION_LAYERS = {"attention", "chunked_attention", "full_attention", "sliding_attention"}
_RECURRENT, _SPARSE = "a recurrent state", "an indexer that chooses which tokens to attend to"
_NEEDS = {
    "compressed_sparse_attention": f"a compressed cache and {_SPARSE}",
    "conv": _RECURRENT,
    "hybrid": _RECURRENT,
    "hybrid_sliding": _RECURRENT,
    "indexed_attention": _SPARSE,
    "linear_attention": _RECURRENT,
    "mamba": _RECURRENT,
}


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
        _check_sizes_were_read(given, config)
        if unknown := set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS:
            needs = _NEEDS.get(min(unknown), "more than attention over keys and values")
            raise LoadError(f"its {min(unknown)} layers need {needs}")
        module = build_module(config, torch.float32)
        context, reason = choose_context(text, max_model_len)
    except LoadError:
        raise
    except Exception as error:
        if error.args == (IMPLEMENTATION,):  # it looked for us in a table of its own classes
            raise LoadError("it does not use transformers' attention interface") from error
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


def _check_sizes_were_read(given: dict[str, Any], config: PreTrainedConfig) -> None:
    """A wrapper's config that lacks its text part silently gets transformers' default one."""
    text = config.get_text_config()
    names = [name for name in config.sub_configs if getattr(config, name, None) is text]
    if names and names[0] not in given:
        for name in ("hidden_size", "num_hidden_layers", "num_attention_heads", "sliding_window"):
            if given.get(name) not in (None, getattr(text, name, None) or given.get(name)):
                raise LoadError(f"config.json has {name} outside {names[0]}, where it is not read")


def is_table(found: Survey, name: str, shape: tuple[int, ...]) -> bool:
    """An embedding, or the output layer."""
    is_head = found.roles[name] == "linear" and not name.startswith(f"{found.body}.")
    return found.roles[name] == "table" or (is_head and shape[0] >= found.vocab_size)
