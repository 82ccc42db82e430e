"""Reads a checkpoint into transformers' module, packing each matrix as it comes."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from triolet.kernels.interface import Kernels, Quantized
from triolet.kernels.plain import dequantize
from triolet.model.checkpoint.expert_reader import ExpertLayer, ExpertReader
from triolet.model.checkpoint.linear_reader import (
    ACTIVATION_SCALES,
    LinearReader,
    Weight,
    WeightSlice,
)
from triolet.model.checkpoint.module_names import Conversion, match_names
from triolet.model.checkpoint.tensors import FLOATS, DummyTensors, TensorSource, unknown_tensor
from triolet.model.errors import LoadError
from triolet.model.networks.fallback.captures import Captures
from triolet.model.networks.fallback.description import ModuleDescription, is_table
from triolet.model.networks.fallback.experts import PackedExperts, expert_matrices
from triolet.model.networks.fallback.modules import build_module, put_tensor
from triolet.model.networks.fallback.norms import fuse_norm
from triolet.model.networks.fallback.packed import PackedMatrix, PackedWeight, call_kernels_directly
from triolet.model.networks.fallback.survey import is_within
from triolet.model.options import Quantization
from triolet.model.quantization.quantize import quantize_for

_NUMBERS = (*FLOATS, torch.int32, torch.int64)
# Stored masks and angles, and the extra layers that some models have for drafting.
_CHANGES_NOTHING = r"\.inv_freq$|\.position_ids$|\.att(n|ention)\.(masked_)?bias$|(^|\.)mtp\."
_ROUTER = re.compile(r"\b(gate|router)\.(\w+\.)?weight$")


class ModuleReader:
    """Builds the module, and gives it weights. It is used once."""

    def __init__(
        self,
        description: ModuleDescription,
        source: TensorSource,
        kernels: Kernels[Any, Any],
        captures: Captures | None,
        dtype: torch.dtype | None = None,  # None keeps each matrix's own
        quantization: Quantization | None = None,
        has_fp8: bool = False,
        check_packed: Callable[[PackedMatrix, Weight], None] = lambda packed, weight: None,
        check_experts: Callable[[Sequence[Weight]], None] = lambda weights: None,
    ) -> None:
        self._description, self._source, self._kernels = description, source, kernels
        self._dtype, self._quantization, self._check_packed = dtype, quantization, check_packed
        self._survey, self._captures = description.survey, captures
        self._check_experts = check_experts
        self._linears = partial(LinearReader, source, description.format, has_fp8=has_fp8)
        self._module = module = build_module(description.config, kernels.dtype)
        self._empty: dict[str, Tensor] = module.state_dict(keep_vars=True)
        self._names = match_names(module, source.unread)
        if isinstance(source, DummyTensors):
            self._names.origins.update({name: name for name, _ in module.named_parameters()})
        self._converted: dict[str, Tensor] = {}  # made along with another, and not yet asked for

    def read_all(self, check_stop: Callable[[], None]) -> Any:
        module, roles, tied = self._module, self._survey.roles, defaultdict(list)
        for name, tensor in self._empty.items():
            if name in roles:
                tied[id(tensor)].append(name)
        for names in tqdm(tied.values(), "Loading", unit="tensor", disable=None, leave=False):
            check_stop()
            self._read_tied(names)
        for name, buffer in list(module.named_buffers(remove_duplicate=False)):
            if name in self._empty and self._is_needed(name):
                buffer = self._floats(name).to(buffer.dtype, copy=True)
            put_tensor(module, name, buffer.to(self._kernels.device))
        self._refuse_unknown()
        for name, part in module.named_modules():
            call_kernels_directly(part)
            if self._captures is not None and not self._is_unused(name):
                fuse_norm(part, self._kernels, self._captures)
        return module

    def _is_needed(self, buffer: str) -> bool:
        if isinstance(self._source, DummyTensors) or self._is_unused(buffer):
            return False
        optional = self._module._keys_to_ignore_on_load_missing or ()
        return buffer in self._names.origins or not any(re.search(p, buffer) for p in optional)

    def _is_unused(self, name: str) -> bool:
        return any(is_within(name, part) for part in self._survey.unused)

    def _read_tied(self, names: list[str]) -> None:
        """Names of one parameter. As in transformers, one that is stored and differs is untied."""
        roles = self._survey.roles
        for name in names:
            if roles[name] == "unused":
                put_tensor(self._module, name, self._stand_in(name))
        if not (names := [name for name in names if roles[name] != "unused"]):
            return
        if roles[names[0]] == "experts":
            for name in names:
                self._read_experts(name.rpartition(".")[0], name)
            return
        first, *others = [name for name in names if name in self._names.origins] or names[:1]
        shared = self._weight(first)
        for name in others:
            own = self._weight(name)
            if not (isinstance(own, Tensor) and isinstance(shared, Tensor) and own.equal(shared)):
                self._install([name], own)
                names.remove(name)
        self._install(names, shared)

    def _install(self, names: list[str], weight: Weight) -> None:
        roles, packed = self._survey.roles, None
        for name in names:
            if roles[name] == "plain":
                wanted = torch.float32 if self._stays_float32(name) else self._empty[name].dtype
                tensor = _as_floats(weight).to(self._kernels.device, wanted, copy=True)
                put_tensor(self._module, name, tensor.contiguous())
                continue
            packed = packed or self._pack([n for n in names if roles[n] != "plain"], weight)
            stand_in = self._stand_in(name)
            is_transposed = roles[name] == "transposed"
            put_tensor(self._module, name, PackedWeight.of(name, stand_in, packed, is_transposed))

    def _stays_float32(self, name: str) -> bool:
        module = self._module
        patterns = [*(module._keep_in_fp32_modules_strict or ())]
        if self._kernels.dtype == torch.float16:
            patterns += module._keep_in_fp32_modules or ()
        return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)

    def _stand_in(self, name: str) -> Tensor:
        """It takes no memory, and spoils any result that it gets into."""
        like = self._empty[name]
        nan = torch.full((), torch.nan, device=self._kernels.device)
        return nan.to(like.dtype).expand(like.shape)

    def _pack(self, names: list[str], weight: Weight) -> PackedMatrix:
        outputs, inputs = (weight if isinstance(weight, Tensor) else weight.codes).shape
        quantization = self._quantization
        if any(self._survey.roles[name] == "table" for name in names):
            weight = _as_floats(weight)
        if any(is_table(self._survey, name, (outputs, inputs)) for name in names):
            quantization = quantization and "int8"  # four bits cost far more in a table
        elif _ROUTER.search(names[0]):
            quantization = None
        weight = self._convert(weight, quantization)
        shape = self._empty[names[0]].shape
        outputs, inputs = shape[::-1] if self._survey.roles[names[0]] == "transposed" else shape
        matrix = self._kernels.pack(weight)
        packed = PackedMatrix(self._kernels, matrix, outputs, inputs, self._captures)
        self._check_packed(packed, weight)
        return packed

    def _convert(self, weight: Weight, quantization: Quantization | None) -> Weight:
        if isinstance(weight, Quantized):
            return weight
        if quantization is not None:
            return quantize_for(self._kernels, weight, quantization)
        return weight.to(self._dtype or weight.dtype)

    def _weight(self, name: str) -> Weight:
        """A matrix that is to be packed comes as `[outputs, inputs]`."""
        origin, shape = self._names.origins.get(name), self._empty[name].shape
        is_transposed = self._survey.roles[name] == "transposed"
        if not (isinstance(origin, str) and origin.endswith(".weight") and len(shape) == 2):
            return self._floats(name).T if is_transposed else self._floats(name)
        outputs, inputs = shape[::-1] if is_transposed else shape
        layer = origin.removesuffix(".weight")
        whole = WeightSlice(layer, outputs, inputs, range(outputs), range(inputs))
        reader = self._linears(transposed=is_transposed)
        if f"{name.removesuffix('.weight')}.bias" not in self._empty:
            reader.bias(whole, expected=False)
        return reader.weight(whole)

    def _floats(self, name: str) -> Tensor:
        origin, shape = self._names.origins.get(name), tuple(self._empty[name].shape)
        if isinstance(origin, str):
            return self._source.read(origin, shape, dtypes=_NUMBERS)
        if origin is not None and name not in self._converted:
            self._converted |= origin.run(self._module, self._stored)
        if (tensor := self._converted.pop(name, None)) is None:
            raise LoadError(f"the checkpoint lacks the tensor {name}")
        if tensor.shape != shape:
            raise LoadError(f"{name} has shape {(*tensor.shape,)}, but config.json implies {shape}")
        return tensor

    def _stored(self, name: str) -> Tensor:
        if (shape := self._source.shape_of(name)) is None:
            raise LoadError(f"{name} is quantized, and transformers' module rearranges it")
        return self._source.read(name, shape, dtypes=_NUMBERS)

    def _read_experts(self, path: str, asked: str) -> None:
        part = self._module.get_submodule(path)
        up_name, down_name = names = [f"{path}.{own}" for own in expert_matrices(part)]
        if asked != up_name:
            return  # both are read at once
        convert = partial(self._convert, quantization=self._quantization)
        reader = ExpertReader(self._linears(), self._kernels, convert, self._check_experts)
        if (layer := self._stored_one_by_one(part, up_name, down_name)) is not None:
            up, down = reader.read(layer)
        else:

            def pack(name: str) -> tuple[tuple[Any, int]]:
                if (stored := self._quantized_whole(name)) is not None:
                    count, *sizes = self._empty[name].shape
                    outputs, inputs = sizes[::-1] if part.is_transposed else sizes
                    return ((reader.read_fused(stored, count, outputs, inputs), outputs),)
                fused = self._floats(name).mT if part.is_transposed else self._floats(name)
                return ((reader.pack([*map(convert, fused)]), fused.shape[1]),)

            up, down = map(pack, names)
        part.forward = PackedExperts(part, self._kernels, up, down)
        for name in names:
            put_tensor(self._module, name, PackedWeight.of(name, self._stand_in(name), None))

    def _quantized_whole(self, name: str) -> str | None:
        """What the checkpoint calls these fused experts, if it has them in MXFP4."""
        found = (old for old, new in self._names.renamed.items() if new == f"{name}_blocks")
        stored = next(found, None) if self._description.format else None
        return None if stored is None else stored.removesuffix("_blocks")

    def _stored_one_by_one(self, part: Any, up: str, down: str) -> ExpertLayer | None:
        count, hidden, inner = self._empty[down].shape
        origins = [self._names.origins.get(name) for name in (up, down)]
        ups, downs = (o.expert_names(count) if isinstance(o, Conversion) else None for o in origins)
        if not (ups and downs and part.has_gate) or part.is_transposed:
            return None
        sizes: dict[str, Any] = {"count": count, "hidden_size": hidden, "inner_size": inner}
        return ExpertLayer(gate_up=tuple(ups), down=downs[0], own=range(inner), **sizes)

    def _refuse_unknown(self) -> None:
        module, text = self._module, self._description.config.get_text_config()
        patterns = [_CHANGES_NOTHING, *(module._keys_to_ignore_on_load_unexpected or ())]
        patterns += [ACTIVATION_SCALES] if self._description.format else []
        drafting = range(getattr(text, "num_nextn_predict_layers", None) or 0)
        patterns += [rf"\.layers\.{text.num_hidden_layers + extra}\." for extra in drafting]
        ignored, buffers = re.compile("|".join(patterns)), dict(module.named_buffers())
        for stored in sorted(self._source.unread):
            name = self._names.renamed[stored]
            is_known = name in buffers or self._is_unused(name)
            if not (is_known or ignored.search(stored) or ignored.search(name)):
                raise unknown_tensor(stored)


def _as_floats(weight: Weight) -> Tensor:
    return dequantize(weight) if isinstance(weight, Quantized) else weight
