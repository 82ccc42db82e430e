"""Reads config.json, with the quantization that some tools describe in a file of their own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from triolet.model.checkpoint.json_files import read_json
from triolet.model.checkpoint.tensors import GPTQ_FILE, tensor_names
from triolet.model.quantization.formats import read_format

_MODELOPT_FILE, _AWQ_FILE = "hf_quant_config.json", "quant_config.json"
_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
_QUANTIZED = (".qweight", "weight_scale", "scale_inv", ".k_scale")  # how such tensors' names end


TensorNames = Callable[[], list[str] | None]


def read_config(folder: Path, ask_hub: TensorNames = lambda: None) -> dict[str, Any]:
    """Its `quantization_config` is filled in from wherever the checkpoint has it."""
    config = read_json(folder / "config.json")
    text = config.get("text_config")
    given = config.get("quantization_config")
    given = given or (text.get("quantization_config") if isinstance(text, dict) else None)
    if not given or (isinstance(given, dict) and _says_too_little(given)):
        given = _from_other_files(folder, ask_hub) or given
    return config | {"quantization_config": given} if given else config


def _says_too_little(given: dict[str, Any]) -> bool:
    names_an_algorithm = "quant_algo" in given or "quantization" in given
    return given.get("quant_method") in (None, "modelopt") and not names_an_algorithm


def _from_other_files(folder: Path, ask_hub: TensorNames) -> dict[str, Any] | None:
    files = [file for file in (_MODELOPT_FILE, GPTQ_FILE, _AWQ_FILE) if (folder / file).exists()]
    if not files:
        return None
    names = tensor_names(folder) or ask_hub()
    if names is not None and not any(name.endswith(_QUANTIZED) for name in names):
        return None  # it was left behind when the weights were turned back into floats
    given = read_json(folder / (file := files[0]))
    if file == _MODELOPT_FILE:
        given["quant_method"] = "modelopt"
    elif "w_bit" in given:
        given = {"quant_method": "awq"} | {_AWQ_KEYS.get(key, key): given[key] for key in given}
    elif file == GPTQ_FILE:
        given.setdefault("quant_method", "gptq")
    read_format(given, file)  # so that a refusal names this file
    return given
