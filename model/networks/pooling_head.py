"""The layers that a pooled vector goes through."""

from collections.abc import Sequence

import attrs
from torch import Tensor

from triolet.kernels.interface import Activation, Norm
from triolet.model.networks.step import Projection, Step


@attrs.frozen
class Linear:
    projection: Projection
    activation: Activation | None


@attrs.frozen
class PoolingHead:
    layers: Sequence[Linear | Norm]
    width: int  # of its output

    def forward(self, step: Step, pooled: Tensor) -> Tensor:
        """[texts, pooled width] -> [texts, width]. `pooled` may be left changed."""
        for index, layer in enumerate(self.layers):
            if isinstance(layer, Norm):
                step.kernels.norm(pooled, pooled, layer)
                continue
            pooled = step.linear(f"head {index}", pooled, layer.projection)
            if layer.activation is not None:
                step.kernels.activate(pooled, pooled, layer.activation)
        return pooled
