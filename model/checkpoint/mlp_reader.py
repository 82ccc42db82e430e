"""Reads a layer's MLP, or its mixture of experts."""

import torch

from triolet.kernels.interface import Norm, RoutingRule
from triolet.model.checkpoint.expert_reader import ExpertLayer, ExpertReader
from triolet.model.checkpoint.packer import Packer, as_floats
from triolet.model.networks.architecture import Experts, LayerConfig
from triolet.model.networks.layers.mlp import MixtureOfExperts, Mlp, MlpBesideExperts
from triolet.model.networks.parameters import FeedForward
from triolet.model.networks.shard import Shard
from triolet.model.networks.step import Projection


def read_feed_forward(packer: Packer, shard: Shard, layer: LayerConfig) -> FeedForward:
    arch, names, experts = shard.arch, shard.arch.names, shard.arch.experts
    if experts is None or not layer.has_experts:
        return _mlp(packer, shard, names.gate_up, names.down, arch.inner_size)
    if not experts.beside_mlp:
        return _mixture(packer, shard, experts)
    router_scale = packer.floats("router.scale", arch.hidden_size) * arch.hidden_size**-0.5
    return MlpBesideExperts(
        mlp=_mlp(packer, shard, names.gate_up, names.down, arch.inner_size),
        mlp_out_norm=packer.norm("post_feedforward_layernorm_1"),
        router_norm=Norm(router_scale, arch.norm_eps),
        mixture_norm=packer.norm("pre_feedforward_layernorm_2"),
        mixture=_mixture(packer, shard, experts),
        mixture_out_norm=packer.norm("post_feedforward_layernorm_2"),
    )


def _mlp(packer: Packer, shard: Shard, gate_up: tuple[str, ...], down: str, size: int) -> Mlp:
    arch, inner = shard.arch, (size, shard.inner(size))
    parts = packer.column_parallel(gate_up, [inner] * (1 + arch.gated))
    return Mlp(
        gate_up=packer.project(parts, arch.mlp_bias),
        down=packer.row_parallel(down, *inner, arch.mlp_bias),
        activation=arch.activation,
        gated=arch.gated,
    )


def _mixture(packer: Packer, shard: Shard, experts: Experts) -> MixtureOfExperts:
    arch, names = shard.arch, shard.arch.names
    gate_up, down = ExpertReader(packer.linears, packer.kernels, packer.convert).read(
        ExpertLayer(
            gate_up=tuple(packer.prefix + name for name in names.expert_gate_up),
            down=packer.prefix + names.expert_down,
            count=experts.count,
            hidden_size=arch.hidden_size,
            inner_size=experts.inner_size,
            own=shard.inner(experts.inner_size),
            has_biases=experts.bias,
            interleaved=experts.interleaved,
        )
    )
    shared = shared_gate = None
    if experts.shared_size:
        own = packer.under(names.shared_expert)
        shared = _mlp(own, shard, ("gate_proj", "up_proj"), "down_proj", experts.shared_size)
        if names.shared_expert_gate is not None:
            shared_gate = _in_floats(packer, names.shared_expert_gate, 1, has_bias=False)
    ((router, _),) = _in_floats(packer, names.router, experts.count, experts.bias)
    return MixtureOfExperts(
        router=router,
        rule=_routing_rule(packer, experts),
        count=experts.count,
        chosen=experts.chosen,
        experts=Mlp(gate_up=gate_up, down=down, activation=arch.swiglu or arch.activation),
        shared=shared,
        shared_gate=shared_gate,
    )


def _in_floats(packer: Packer, name: str, outputs: int, has_bias: bool) -> Projection:
    (weight,), biases = packer.read(parts := [packer.slice(name, outputs)], has_bias)
    return packer.unquantized().pack(parts, [as_floats(weight)], biases)


def _routing_rule(packer: Packer, experts: Experts) -> RoutingRule:
    names, count, scales = packer.arch.names, experts.count, None
    if names.expert_scales is not None:
        scales = packer.floats(names.expert_scales, count)
    elif experts.scale != 1:
        scales = torch.full((count,), float(experts.scale), device=packer.kernels.device)
    return RoutingRule(
        scoring=experts.scoring,
        renormalise=experts.renormalise,
        bias=None if names.choice_bias is None else packer.floats(names.choice_bias, count),
        groups=experts.groups,
        chosen_groups=experts.chosen_groups,
        scales=scales,
    )
