"""Reads a checkpoint's vision tower, a layer at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from triolet.kernels.interface import Attention, Kernels, Norm
from triolet.model.checkpoint.encoder_reader import LayerReader, pack_matrix
from triolet.model.checkpoint.tensors import TensorSource
from triolet.model.networks.encoders.network import Encoder, EncoderLayer
from triolet.model.networks.pooling_head import Linear, PoolingHead
from triolet.model.networks.vision.architecture import TowerArchitecture
from triolet.model.networks.vision.tiling import Tiler
from triolet.model.networks.vision.tower import Tower
from triolet.model.options import Quantization

_QUANTIZED = (".qweight", "_packed", "weight_scale", "scale_inv")  # how such tensors' names end


def _root_of(arch: TowerArchitecture, source: TensorSource) -> str | None:
    table = f"{arch.names.positions}.weight"
    return next((root for root in arch.names.roots if source.shape_of(root + table)), None)


def why_unreadable(arch: TowerArchitecture, source: TensorSource) -> str | None:
    if (root := _root_of(arch, source)) is None:
        return "the checkpoint has no vision tower" if source.unread else None
    is_quantized = any(n.startswith(root) and n.endswith(_QUANTIZED) for n in source.unread)
    return "its vision tower is quantized" if is_quantized else None


class TowerReader:
    def __init__(
        self,
        tiler: Tiler,
        source: TensorSource,
        kernels: Kernels[Any, Any],
        dtype: torch.dtype | None,
        quantization: Quantization | None,
    ) -> None:
        self._arch, self._processor = tiler.arch, tiler.processor
        self._source, self._kernels = source, kernels
        root = _root_of(tiler.arch, source) or tiler.arch.names.roots[0]
        rounding: Quantization | None = quantization and "int8"  # four bits cost a tower too much
        self._layers = LayerReader(source, kernels, root, dtype, rounding)

    def read(
        self, layers: int, hidden_size: int, max_rows: int, check_stop: Callable[[], None]
    ) -> Tower:
        """Its first layers, with heads that give rows of `hidden_size`."""
        arch, names, device = self._arch, self._arch.names, self._kernels.device
        size = arch.width // arch.heads
        attention = Attention(
            heads=arch.heads,
            kv_heads=arch.heads,
            head_size=size,
            scale=size**-0.5,
            rotary=torch.zeros(max_rows, size, device=device) if arch.rotary_theta else None,
        )
        read = []
        for index in range(layers):
            check_stop()
            read.append(self._layer(names.layer.format(index), attention))
        gains, offsets = self._normalisation()
        taps = [f"deepstack_merger_list.{index}" for index in range(len(arch.taps))]
        return Tower(
            arch=arch,
            gains=gains.to(device),
            offsets=offsets.to(device),
            patches=((self._patches(), arch.width),),
            positions=self._positions().to(device, torch.float32, copy=True),
            encoder=Encoder(
                width=arch.width,
                inner_size=arch.inner_size,
                layers=tuple(read),
                activation=arch.activation,
                norms_first=True,
            ),
            final_norm=self._norm(names.final_norm),
            head=self._head(hidden_size),
            averages=arch.family == "gemma3",
            taps={
                layer: self._merger(name, hidden_size, [self._norm(f"{name}.norm", arch.group)])
                for layer, name in zip(arch.taps, taps, strict=True)
            },
        )

    def _norm(self, name: str, patches: int = 1) -> Norm:
        return self._layers.norm(name, patches * self._arch.width, self._arch.norm_eps)

    def _layer(self, own: str, attention: Attention) -> EncoderLayer:
        names, size, inner = self._arch.names, self._arch.width, self._arch.inner_size
        project = self._layers.project
        return EncoderLayer(
            attention=attention,
            attention_norm=self._norm(f"{own}.{names.attention_norm}"),
            qkv=project([f"{own}.{name}" for name in names.qkv], 3 * size, size),
            attention_out=project([f"{own}.{names.attention_out}"], size, size),
            mlp_norm=self._norm(f"{own}.{names.mlp_norm}"),
            up=project([f"{own}.{names.up}"], inner, size),
            down=project([f"{own}.{names.down}"], size, inner),
        )

    def _normalisation(self) -> tuple[Tensor, Tensor]:
        processor, area = self._processor, self._arch.patch_size**2
        given = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        mean, deviation = (torch.tensor(each).float().expand(3) for each in given)
        gains = (processor.rescale_factor if processor.do_rescale else 1) / deviation
        return gains.repeat_interleave(area), (-mean / deviation).repeat_interleave(area)

    def _patches(self) -> Any:
        """The convolution, as a matrix. Every frame of an image is the same, so theirs add up."""
        arch, name = self._arch, self._layers.root + self._arch.names.patches
        frames = [arch.frames] if arch.frames else []
        shape = arch.width, 3, *frames, arch.patch_size, arch.patch_size
        weight = self._source.read(f"{name}.weight", shape).float()
        bias = self._source.read(f"{name}.bias", (arch.width,))
        return self._kernels.pack((weight.sum(dim=2) if frames else weight).flatten(1), bias)

    def _positions(self) -> Tensor:
        arch, side = self._arch, self._arch.side
        name = f"{self._layers.root}{arch.names.positions}.weight"
        table = self._source.read(name, (side * side, arch.width))
        if arch.family not in ("idefics3", "smolvlm"):
            return table
        # transformers finds a patch's entry by fractions, which can round to the one before.
        fractions = torch.arange(side) * (1.0 / torch.tensor(side))
        entries = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
        return table[(entries[:, None] * side + entries).flatten()]

    def _head(self, outputs: int) -> PoolingHead:
        arch, layers = self._arch, self._layers
        if arch.family == "qwen3_vl":
            return self._merger("merger", outputs, [])
        if arch.family != "gemma3":
            layers = attrs.evolve(layers, root="model.connector.")
            size = arch.group * arch.width
            projection = layers.project(["modality_projection.proj"], outputs, size, bias=False)
            return PoolingHead([Linear(projection, None)], outputs)
        root = layers.root.partition("vision_tower")[0] + "multi_modal_projector."
        gains = self._source.read(f"{root}mm_soft_emb_norm.weight", (arch.width,))
        weight = self._source.read(f"{root}mm_input_projection_weight", (arch.width, outputs))
        matrix = pack_matrix(self._kernels, weight.T.contiguous(), None, layers.dtype, None)
        norm = Norm(1 + gains.to(self._kernels.device, torch.float32), arch.norm_eps)
        return PoolingHead([norm, Linear(((matrix, outputs),), None)], outputs)

    def _merger(self, name: str, outputs: int, norms: Sequence[Norm]) -> PoolingHead:
        size, project = self._arch.group * self._arch.width, self._layers.project
        first = Linear(project([f"{name}.linear_fc1"], size, size), "gelu")
        last = Linear(project([f"{name}.linear_fc2"], outputs, size), None)
        return PoolingHead([*norms, first, last], outputs)
