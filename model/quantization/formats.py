"""Reads `quantization_config`, and refuses by name what the loader could not honour."""

from typing import Any, Literal

import attrs

from triolet.model.errors import LoadError, one_line, unsupported


@attrs.frozen(kw_only=True)
class QuantizationFormat:
    """Which layers are quantized, and in how many groups, is read from their tensors."""

    method: Literal["awq", "gptq", "fp8", "compressed-tensors"]
    bits: int  # the most that a layer has
    group: int | None = None  # inputs that share a scale
    block_outputs: int | None = None  # and outputs, where scales are for blocks
    zero_offset: int = 0  # what a stored zero point is too low by
    quantizes_activations: bool = False
    fp8_inputs: bool = False  # it was made to have the inputs of every FP8 layer rounded to FP8


def read_format(given: Any) -> QuantizationFormat | None:
    if not given:
        return None
    try:
        return _read(given)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"quantization_config in config.json is not valid: {one_line(error)}"
        raise LoadError(cause) from error


def _setting(given: dict[str, Any], name: str, *allowed: Any) -> Any:
    """The first of `allowed` is the default."""
    value = allowed[0] if given.get(name) is None else given[name]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise unsupported(f"quantization_config's {name}", value)
    return value


def _group(size: Any) -> int | None:
    return int(size) if size is not None and size > 0 else None


def _read(given: dict[str, Any]) -> QuantizationFormat:
    match given["quant_method"]:
        case "awq":
            _setting(given, "version", "gemm")
            _setting(given, "format", "gemm")
            _setting(given, "zero_point", True)
            group = _group(given.get("group_size", 128))
            return QuantizationFormat(method="awq", bits=_setting(given, "bits", 4), group=group)
        case "gptq":
            _setting(given, "is_marlin_format", False)
            _setting(given, "dynamic", {})
            _setting(given, "pack_dtype", "int32")
            layouts = [_setting(given, key, "gptq", "gptq_v2") for key in _GPTQ_LAYOUT_KEYS]
            return QuantizationFormat(
                method="gptq",
                bits=_setting(given, "bits", 4),
                group=_group(given.get("group_size", 128)),
                zero_offset=0 if "gptq_v2" in layouts else 1,
            )
        case "fp8":
            _setting(given, "fmt", "e4m3")
            outputs, group = map(_group, given.get("weight_block_size") or (None, None))
            return QuantizationFormat(
                method="fp8",
                bits=8,
                group=group,
                block_outputs=outputs,
                quantizes_activations=True,
                fp8_inputs=True,
            )
        case "compressed-tensors":
            return _compressed_tensors(given)
    raise unsupported("quant_method", given["quant_method"])


_GPTQ_LAYOUT_KEYS = ("checkpoint_format", "format")
_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


def _compressed_tensors(given: dict[str, Any]) -> QuantizationFormat:
    _setting(given, "format", *_LAYOUTS, "mixed-precision")
    _setting(given, "transform_config", {})
    _setting(given.get("sparsity_config") or {}, "format", "dense")
    schemes = list(given["config_groups"].values())
    bits, blocks, input_types = 0, set(), set()
    for scheme in schemes:
        _setting(scheme, "format", *_LAYOUTS)
        weights = scheme.get("weights") or {}
        _setting(weights, "strategy", "tensor", "channel", "group", "block")
        is_integer = _setting(weights, "type", "int", "float") == "int"
        own = _setting(weights, "num_bits", *((8, 4) if is_integer else (8,)))
        _setting(weights, "symmetric", *((True, False) if own == 4 else (True,)))
        bits = max(bits, own)
        if not is_integer:
            inputs = scheme.get("input_activations") or {}
            input_types.add((inputs.get("type"), inputs.get("num_bits")))
        blocks.add(tuple(weights.get("block_structure") or (None, weights.get("group_size"))))
    # Where the schemes differ, each layer's sizes follow from the shape of its scales.
    outputs, group = map(_group, blocks.pop() if len(blocks) == 1 else (None, None))
    return QuantizationFormat(
        method="compressed-tensors",
        bits=bits,
        group=group,
        block_outputs=outputs,
        quantizes_activations=bool(given.get("kv_cache_scheme"))
        or any(scheme.get("input_activations") for scheme in schemes),
        fp8_inputs=input_types == {("float", 8)},
    )
