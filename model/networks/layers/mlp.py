"""What follows a layer's mixer: one MLP, or a mixture of experts."""

import attrs
import torch
from torch import Tensor

from triolet.kernels.interface import Activation, ClampedSwiglu, Norm, Routing, RoutingRule
from triolet.model.networks.step import Matrix, Projection, Step, width_of


@attrs.frozen(kw_only=True)
class Mlp:
    gate_up: Projection
    down: Projection
    activation: Activation | ClampedSwiglu
    gated: bool = True

    def forward(self, step: Step, hidden: Tensor, residual: Tensor) -> None:
        self.apply(step, hidden, hidden)
        step.all_reduce(hidden)

    def apply(
        self, step: Step, out: Tensor | str, x: Tensor, routing: Routing | None = None
    ) -> Tensor:
        """This rank's term. With a routing, each matrix is that of every expert."""
        inner = width_of(self.gate_up) // (1 + self.gated)
        gate_up = step.linear("gate and up", x, self.gate_up, routing)  # [rows or pairs, 2 * inner]
        activated = step.buffer("activated", inner, each=len(gate_up) // step.rows)
        step.kernels.activate(activated, gate_up, self.activation)  # [rows or pairs, inner]
        return step.linear(out, activated, self.down, routing)  # [rows or pairs, hidden]


@attrs.frozen(kw_only=True)
class MixtureOfExperts:
    router: Matrix
    rule: RoutingRule
    count: int
    chosen: int
    experts: Mlp
    shared: Mlp | None = None  # an expert that every row goes to
    shared_gate: Projection | None = None  # with one output, whose sigmoid weighs that expert

    def forward(self, step: Step, hidden: Tensor, residual: Tensor) -> None:
        self.apply(step, hidden, hidden)
        step.all_reduce(hidden)

    def apply(self, step: Step, hidden: Tensor, router_input: Tensor) -> None:
        """Replace `hidden` with this rank's term."""
        kernels, routing = step.kernels, step.routing("chosen", self.count, self.chosen)
        scores = step.buffer("scores", self.count, torch.float32)
        step.matmul(scores, router_input, self.router)  # [rows, experts]
        kernels.route(routing, scores, self.rule)
        outputs = self.experts.apply(step, "outputs", hidden, routing)  # [rows * chosen, hidden]
        if self.shared is None:
            return kernels.combine(hidden, outputs, routing)  # [rows, hidden]
        shared = self.shared.apply(step, "shared", hidden)  # [rows, hidden]
        if self.shared_gate is not None:
            gates = step.linear("shared gate", hidden, self.shared_gate)  # [rows, 1]
            kernels.gate(shared, shared, gates, "sigmoid")
        kernels.combine(hidden, outputs, routing)
        kernels.add(hidden, hidden, shared)


@attrs.frozen(kw_only=True)
class MlpBesideExperts:
    """Gemma 4's sum of an MLP and a mixture. The mixture has its own norms of the residual."""

    mlp: Mlp
    mlp_out_norm: Norm
    router_norm: Norm
    mixture_norm: Norm
    mixture: MixtureOfExperts
    mixture_out_norm: Norm

    def forward(self, step: Step, hidden: Tensor, residual: Tensor) -> None:
        kernels, size = step.kernels, hidden.shape[1]
        self.mlp.forward(step, hidden, residual)
        kernels.norm(hidden, hidden, self.mlp_out_norm)

        mixed, router_input = step.buffer("mixed", size), step.buffer("router input", size)
        kernels.norm(router_input, residual, self.router_norm)
        kernels.norm(mixed, residual, self.mixture_norm)
        self.mixture.apply(step, mixed, router_input)
        step.all_reduce(mixed)
        kernels.norm(mixed, mixed, self.mixture_out_norm)
        kernels.add(hidden, hidden, mixed)
