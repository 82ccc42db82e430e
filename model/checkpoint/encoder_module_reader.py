"""Has transformers load an encoder, and then packs its linear layers for our kernels."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from triolet.kernels.interface import Kernels
from triolet.model.errors import LoadError, one_line
from triolet.model.networks.encoders.module import EncoderModuleDescription
from triolet.model.networks.fallback.packed import PackedMatrix, PackedWeight
from triolet.model.networks.step import Matrix


def read_encoder_module(
    description: EncoderModuleDescription, folder: Path | None, kernels: Kernels[Any, Any]
) -> Any:
    """With no folder, its weights are made up."""
    kind, config = description.module_class, copy.deepcopy(description.config)
    config.use_cache = False
    try:
        if folder is None:
            return kind._from_config(config, dtype=kernels.dtype).eval().to(kernels.device)
        module, found = kind.from_pretrained(
            folder,
            config=config,
            dtype=kernels.dtype,
            use_safetensors=True,
            output_loading_info=True,
        )
    except Exception as error:
        raise LoadError(f"its weights cannot be read: {one_line(error)[:300]}") from error
    # Only a classifier reads the pooler, and many embedders were saved without one.
    missing = [n for n in found["missing_keys"] if description.classifies or "pooler." not in n]
    if missing:
        raise LoadError(f"the checkpoint lacks the tensor {min(missing)}")
    return module.eval().to(kernels.device)


def pack_linear_layers(
    module: nn.Module,
    kernels: Kernels[Any, Any],
    pack: Callable[[Tensor], Matrix],
    check_stop: Callable[[], None],
) -> None:
    for name, layer in module.requires_grad_(False).named_modules():
        if type(layer) is nn.Linear:
            check_stop()
            weight = layer.weight.data
            packed = PackedMatrix(kernels, pack(weight), *weight.shape)
            like = torch.empty(1, dtype=weight.dtype, device=weight.device).expand(weight.shape)
            parameters: Any = layer._parameters
            parameters["weight"] = PackedWeight.of(name, like, packed)
