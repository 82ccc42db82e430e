"""The options that decide how a model is loaded and run. Each is a flag and a keyword."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, Literal

import attrs

from triolet.model.validators import integer, must_be, one_of, option, positive

DType = Literal["auto", "bfloat16", "float16", "float32"]
DraftQuantization = Literal["int8", "int4", "none"]
KernelChoice = Literal["auto", "cpu", "triton", "torch"]
KvCacheDType = Literal["auto", "int8", "fp8"]
LoadFormat = Literal["auto", "dummy"]
ModelImpl = Literal["auto", "native", "transformers"]
Quantization = Literal["int8", "int4"]
Speculation = Literal["off", "ngram"]


def _as_object(given: str | Mapping[str, Any] | None) -> dict[str, Any]:
    return {**(json.loads(given) if isinstance(given, str) else given or {})}


def _as_name(given: str | os.PathLike[str] | None) -> str | None:
    return None if given is None else os.fspath(given)


def _as_modules(given: Any) -> tuple[tuple[str, str], ...]:
    """Pairs of a name and a path, from a mapping, from pairs or from NAME=PATH."""
    try:
        entries = given.items() if isinstance(given, Mapping) else given or ()
        entries = [entries] if isinstance(entries, str) else entries
        pairs = [_split(entry) if isinstance(entry, str) else entry for entry in entries]
        modules = tuple((name, os.fspath(path)) for name, path in pairs)
        if not all(isinstance(word, str) and word for module in modules for word in module):
            raise TypeError
    except (TypeError, ValueError, KeyError):
        raise ValueError(f"lora_modules must each be NAME=PATH, not {given!r}") from None
    for name, count in Counter(name for name, _ in modules).items():
        if count > 1:
            raise ValueError(f"lora_modules has two adapters named {name!r}")
    return modules


def _split(entry: str) -> Sequence[str]:
    """vLLM also takes a JSON object."""
    if entry.startswith("{"):
        return itemgetter("name", "path")(json.loads(entry))  # type: ignore[no-any-return]
    return entry.split("=", 1)


@attrs.frozen(kw_only=True)
class ModelOptions:
    """The options that every rank needs. `EngineOptions` adds rank 0's own."""

    revision: str | None = option(None, "Branch, tag or commit of a model on the hub.")
    dtype: DType = option("auto", "Type of the weights; auto keeps the stored one.", one_of(DType))
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    kernels: KernelChoice = option("auto", "The kernel back end.", one_of(KernelChoice))
    model_impl: ModelImpl = option(
        "auto",
        "native is Triolet's own transformer; auto falls back on transformers' module.",
        one_of(ModelImpl),
    )
    quantization: Quantization | None = option(
        None, "Quantize the weights while loading.", one_of(Quantization)
    )
    load_format: LoadFormat = option(
        "auto", "dummy makes up random weights, for benchmarks.", one_of(LoadFormat)
    )
    tensor_parallel_size: int = option(
        1, "Split the model over this many GPUs, or processes on a CPU.", integer(1)
    )
    deterministic: bool = option(
        False, "On a GPU, give a request the same bits in any batch. A CPU always does."
    )
    enforce_eager: bool = option(False, "On a GPU, use no CUDA graphs.")
    gpu_memory_utilization: float = option(
        0.9, "The share of a GPU's memory for weights, activations and KV together.", positive(1)
    )
    max_model_len: int | None = option(
        None,
        "Most tokens in a prompt plus its reply. Default: the model's, if it fits.",
        integer(2),
    )
    max_num_seqs: int | None = option(
        None, "Most sequences running at once. Default: 64 on a CPU, 256 on a GPU.", integer(1)
    )
    max_num_batched_tokens: int | None = option(
        None, "Most tokens in one step. Default: 512 on a CPU, 8192 on a GPU.", integer(1)
    )
    kv_cache_tokens: int | None = option(
        None, "Size of the KV pool in tokens. Default: from the memory available.", integer(16)
    )
    kv_cache_dtype: KvCacheDType = option(
        "auto", "int8 and fp8 halve the KV cache, at some loss of quality.", one_of(KvCacheDType)
    )
    speculative: Speculation | None = option(
        None,
        "ngram drafts tokens from a request's own history; the output does not change. "
        "Default: ngram on a CPU, off on a GPU.",
        one_of(Speculation),
    )
    speculative_model: str | None = attrs.field(
        default=None,
        converter=_as_name,
        metadata={"help": "A small model with the same tokenizer, which drafts too."},
    )
    speculative_quantization: DraftQuantization = option(
        "int8", "Of that model, unless it is quantized already.", one_of(DraftQuantization)
    )
    num_speculative_tokens: int = option(
        15, "Most drafts for a sequence in a step; fewer are used if that is faster.", integer(1)
    )
    lora_modules: tuple[tuple[str, str], ...] = attrs.field(
        default=(),
        converter=_as_modules,
        metadata={"help": "NAME=PATH of a LoRA adapter, in a folder or on the hub. May repeat."},
    )
    max_loras: int = option(
        8, "Most adapters on the device at once; requests for others take turns.", integer(1, 1024)
    )
    language_model_only: bool = option(False, "Leave out the vision tower, and read no images.")
    mm_processor_kwargs: str | Mapping[str, Any] | None = option(
        None,
        "Settings of the model's image processor, as JSON, such as its size.",
        must_be("a JSON object", lambda _, __, given: _as_object(given)),
    )

    def __attrs_post_init__(self) -> None:
        if self.speculative_model and self.speculative == "off":
            raise ValueError("speculative_model cannot apply while speculative is off")

    @property
    def adapter_slots(self) -> int:
        return min(self.max_loras, len(self.lora_modules))

    @property
    def processor_settings(self) -> dict[str, Any]:
        return _as_object(self.mm_processor_kwargs)
