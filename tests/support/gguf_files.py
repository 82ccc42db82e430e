"""Writes tiny checkpoints as llama.cpp's converter would."""

import json

import gguf
import numpy as np
from safetensors.torch import load_file

_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_PERMUTED = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}


def write_gguf(folder, path, quantize=None, metadata=None, tensors=None):
    """Llama, Mistral or Mixtral, with plain rotary angles.

    `quantize` is the type of each matrix whose rows are whole blocks; the rest are float32.
    `metadata` and `tensors` add to the file's own or replace them, and None removes one.
    """
    config = json.loads((folder / "config.json").read_text())
    keys = {f"llama.{key}": config.get(setting) for key, setting in _KEYS.items()}
    keys["llama.rope.freq_base"] = float(config["rope_parameters"]["rope_theta"])
    keys |= {f"tokenizer.ggml.{k}": config.get(k) for k in ("bos_token_id", "eos_token_id")}
    stored = _tensors(folder, config) | (tensors or {})
    return write_as_given(path, keys | (metadata or {}), stored, lambda name: quantize)


def write_as_given(path, keys, tensors, type_of=lambda name: None):
    keys = dict(keys)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", "llama"))
    for key, value in keys.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        if values is None:
            continue
        quantize = type_of(name)
        is_matrix = quantize is not None and values.ndim > 1 and "gate_inp" not in name
        if is_matrix and values.shape[-1] % gguf.GGML_QUANT_SIZES[quantize][0] == 0:
            writer.add_tensor(name, gguf.quantize(values, quantize), raw_dtype=quantize)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stored_in(folder):
    stored = {}
    for file in folder.glob("*.safetensors"):
        stored |= {name: tensor.float().numpy() for name, tensor in load_file(file).items()}
    return stored


def renamed(tensors, architecture):
    """From transformers' names to GGUF's."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, 4)
    return {
        names.get_name(name, try_suffixes=(".weight", ".bias")): np.ascontiguousarray(values)
        for name, values in tensors.items()
    }


def keys_of(folder, architecture, own):
    """The sizes that config.json has under Llama's names, and `own`."""
    config = json.loads((folder / "config.json").read_text())
    keys = {key: config.get(setting) for key, setting in _KEYS.items()} | own
    named = {f"{architecture}.{key}": value for key, value in keys.items()}
    return named | {"general.architecture": architecture}


def _tensors(folder, config):
    stored = stored_in(folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for name, values in stored.items():
        parts = name.split(".")
        if parts[-2] in _PERMUTED:
            halves = values.reshape(config[_PERMUTED[parts[-2]]], 2, -1, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if "experts" in parts:
            if parts[-3] != "0":
                continue
            experts = range(config["num_local_experts"])
            values = np.stack([stored[name.replace("experts.0", f"experts.{i}")] for i in experts])
            name = f"layers.{parts[2]}.feed_forward.experts.{parts[-2]}.weight"
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return tensors
