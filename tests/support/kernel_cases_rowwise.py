"""Like kernel_cases.py, for gates, sums and routing rules."""

import attrs
import torch

from tests.support.kernel_cases import agree, indices, poisoned
from triolet.kernels.interface import ClampedSwiglu, Routing, RoutingRule

ACTIVATIONS = ["silu", "gelu_tanh", "sigmoid", "gelu", "relu", "tanh"]
ROUTING_RULES = ["softmax-scales", "sigmoid", "bias", "groups", "groups-without-bias"]


def _small_and_large(width):
    return torch.randn(4, width) * torch.tensor([[0.01], [1], [10], [60]])


def check_activate(kernels):
    x = _small_and_large(74)
    for activation, width in [(ClampedSwiglu(1.702, 7.0), 37), ("sigmoid", 37), ("sigmoid", 74)]:

        def run(backend, activation=activation, width=width):
            out = poisoned(4, width)
            backend.activate(out, x, activation)
            return out

        agree(kernels, run, 1e-5)


def check_gate(kernels, activation, width=37):
    """Whole tensors are compared, so a write outside the columns fails too."""
    given = torch.randn(4, width + 9), _small_and_large(width + 5)

    def run(backend):
        results = []
        for gate_width, into in [(width, 0), (width, 1), (width, 2), (1, 0), (1, 1)]:
            wholes = torch.ones(4, width + 2), *(whole.clone() for whole in given)
            out, x, gates = wholes[0][:, 1:-1], wholes[1][:, 9:], wholes[2][:, 2 : 2 + gate_width]
            backend.gate((out, x, gates)[into], x, gates, activation)
            results += wholes
        return results

    agree(kernels, run, 1e-5)


def check_add(kernels, width=37):
    given = torch.randn(4, width + 9), torch.randn(4, width + 5)

    def run(backend):
        results = []
        for has_y, into, scale in [(1, 0, 1.0), (1, 1, 0.3), (1, 2, -2.0), (0, 0, 1.0), (0, 1, 3)]:
            wholes = torch.ones(4, width + 2), *(whole.clone() for whole in given)
            out, x, y = wholes[0][:, 1:-1], wholes[1][:, 9:], wholes[2][:, 2:-3]
            backend.add((out, x, y)[into], x, y if has_y else None, scale)
            results += wholes
        return results

    agree(kernels, run, 1e-5)


def run_route(backend, scores, rule, chosen):
    rows, experts = scores.shape
    routing = Routing(
        experts=indices([[-1] * chosen] * rows),
        weights=poisoned(rows, chosen),
        pairs=indices([-1] * (rows * chosen)),
        starts=indices([-1] * (experts + 1)),
    )
    backend.route(routing, scores, rule)
    return routing


def routing_rule(name, experts, renormalise):
    # Mostly negative, so that an expert that is left out cannot just be given a merit of zero.
    bias, scales = torch.randint(4, (experts,)) / 8 - 1, torch.rand(experts) + 0.5
    fields = {
        "softmax-scales": {"scoring": "softmax", "scales": scales},
        "sigmoid": {},
        "bias": {"bias": bias},
        "groups": {"bias": bias, "groups": 6, "chosen_groups": 2, "scales": scales},
        "groups-without-bias": {"groups": 3, "chosen_groups": 1},
    }
    return RoutingRule(**{"scoring": "sigmoid", "renormalise": renormalise} | fields[name])


def check_route(kernels, name, rows=21, experts=42, chosen=5):
    scores = 2 * torch.randn(rows, experts)
    scores[0] = 0  # ties between experts, and between groups
    scores[1] = scores[1, :7].repeat(experts)[:experts]
    scores[2] = scores[2].round()
    scores[3] = -200  # every sigmoid is zero
    for renormalise in (False, True):
        rule = routing_rule(name, experts, renormalise)
        agree(kernels, lambda b, rule=rule: attrs.astuple(run_route(b, scores, rule, chosen)), 1e-5)
