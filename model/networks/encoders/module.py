"""Any other encoder, through transformers' own module, with our matmuls in its linear layers."""

import inspect
from functools import partial
from itertools import pairwise
from typing import Any

import attrs
import torch
import transformers
from transformers import PreTrainedConfig

from triolet.model.errors import LoadError, one_line
from triolet.model.networks.encoders.network import TextRows
from triolet.model.networks.fallback.modules import read_config
from triolet.model.networks.step import Step

USUAL_POSITIONS = 512  # for a model whose config states no limit


@attrs.frozen(kw_only=True)
class EncoderModuleDescription:
    """A `ModelDescription` of an encoder that runs through transformers' module."""

    config: PreTrainedConfig
    module_class: Any
    classifies: bool  # the module ends in its own classifier
    native_refusal: str | None  # why our own family of this name does not run it
    vocab_size: int
    hidden_size: int  # of its output
    max_positions: int
    layer_parameters: int
    table_parameters: int

    format = None
    overflows_float16 = True  # nothing tells, so the type that cannot overflow is used

    @property
    def attention_cost(self) -> float:
        return 1 / (6 * int(self.config.get_text_config().hidden_size))  # as in BERT


def describe_encoder_module(
    given: dict[str, Any], classifies: bool, native_refusal: str | None
) -> EncoderModuleDescription:
    config = read_config(given)
    mappings = [transformers.MODEL_FOR_TEXT_ENCODING_MAPPING, transformers.MODEL_MAPPING]
    if classifies:
        mappings = [transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING]
    found: Any = next((m[type(config)] for m in mappings if type(config) in m), None)
    if found is None:
        raise LoadError("it has no module for this job")
    found = found[0] if isinstance(found, tuple) else found
    try:
        with torch.device("meta"):
            module = found._from_config(read_config(given))
        table, text = module.get_input_embeddings().weight, config.get_text_config()
        width = config.num_labels if classifies else text.hidden_size
    except Exception as error:
        raise LoadError(f"its module cannot be built: {one_line(error)[:200]}") from error
    positions = max(0, getattr(text, "max_position_embeddings", 0) or 0) or USUAL_POSITIONS
    for name, part in module.named_modules():  # as in RoBERTa, positions may follow a padding row
        if name.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
            positions = min(positions, part.num_embeddings - part.padding_idx - 1)
    return EncoderModuleDescription(
        config=config,
        module_class=found,
        classifies=classifies,
        native_refusal=native_refusal,
        vocab_size=len(table),
        hidden_size=width,
        max_positions=positions,
        layer_parameters=sum(each.numel() for each in module.parameters()) - table.numel(),
        table_parameters=table.numel(),
    )


class ModuleEncoder:
    """An `EncoderNetwork` that runs each text by itself, so that company changes no bit.

    A classifier's logits stand for the state of each of the text's tokens.
    """

    passes = 1
    attention = None

    def __init__(self, module: Any, description: EncoderModuleDescription) -> None:
        self.width = description.hidden_size
        self._module = module
        self._classifies = description.classifies
        self._takes_types = "token_type_ids" in inspect.signature(module.forward).parameters

    def run_pass(self, number: int, step: Step, rows: TextRows) -> None:
        step.kernels.call(partial(self._run, rows))

    @torch.no_grad()
    def _run(self, rows: TextRows) -> None:
        for start, end in pairwise(dict.fromkeys(rows.layout.span_starts.tolist())):
            given = {"input_ids": rows.tokens[None, start:end].long()}
            if self._takes_types:
                given["token_type_ids"] = rows.token_types[None, start:end].long()
            output = self._module(**given)
            rows.states[start:end] = (output.logits if self._classifies else output[0])[0]
