"""Builds transformers' module for a config, without weights. Only the library's own code runs."""

import copy
import sys
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
)

from triolet.model.errors import LoadError, one_line
from triolet.model.networks.fallback.calling import IMPLEMENTATION, register_attention

# These choose code, perhaps from the hub, or the form of the outputs. None changes a result.
_IGNORED = {
    "_attn_implementation",
    "_attn_implementation_internal",
    "_experts_implementation",
    "_experts_implementation_internal",
    "attn_implementation",
    "auto_map",
    "experts_implementation",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "quantization_config",
    "return_dict",
}


def read_config(given: dict[str, Any]) -> Any:
    if not isinstance(model_type := given.get("model_type"), str) or (
        model_type not in CONFIG_MAPPING
    ):
        cause = f"transformers {transformers.__version__} does not know it"
        raise LoadError(f"{cause}, and no code from a checkpoint is run")
    try:
        return AutoConfig.for_model(**_without_ignored(given))
    except Exception as error:
        raise LoadError(f"config.json is not valid: {one_line(error)}") from error


def _without_ignored(given: Any) -> Any:
    if not isinstance(given, dict):
        return copy.deepcopy(given)
    return {key: _without_ignored(value) for key, value in given.items() if key not in _IGNORED}


def module_class(config: Any) -> Any:
    """For a multimodal config this is the whole wrapper, whose tensors' names the files have."""
    mappings = [MODEL_FOR_CAUSAL_LM_MAPPING]
    if config.get_text_config() is not config:
        mappings.insert(0, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    found = next((each[type(config)] for each in mappings if type(config) in each), None)
    if found is None or config.is_encoder_decoder:
        raise LoadError("it is not a decoder-only language model")
    # Before it is built: a recurrent layer may fetch kernels from the hub when it is.
    text = config.get_text_config()
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), None)
    if any(getattr(each, "_is_stateful", False) for each in (found, causal)):
        raise LoadError("it has layers with a recurrent or compressed state")
    if text is config and not hasattr(sys.modules[found.__module__], "ALL_ATTENTION_FUNCTIONS"):
        raise LoadError("it does not use transformers' attention interface")
    return found


def build_module(config: Any, dtype: torch.dtype) -> Any:
    """Its buffers are filled in, as `from_pretrained` fills them. Its parameters hold nothing."""
    register_attention()
    with torch.device("meta"):
        module = module_class(config)._from_config(
            copy.deepcopy(config),
            dtype=dtype,
            attn_implementation=IMPLEMENTATION,
            experts_implementation="eager",
        )
    for parameter in module.parameters():
        parameter._is_hf_initialized = True
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        put_tensor(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
    with torch.random.fork_rng(devices=[]):
        module.initialize_weights()
    return module.eval().requires_grad_(False)


def put_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """In place of the parameter or buffer with this dotted name."""
    path, _, own = name.rpartition(".")
    owner = module.get_submodule(path)
    holder: Any = owner._parameters if own in owner._parameters else owner._buffers
    holder[own] = tensor
