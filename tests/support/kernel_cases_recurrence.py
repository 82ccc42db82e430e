"""Like kernel_cases.py, for the operations that keep a state for each sequence."""

from collections.abc import Callable

import attrs
import torch

from tests.support.kernel_cases import agree, indices, layout_of, poisoned
from triolet.kernels.interface import DeltaRule, StateSlots

SLOTS, BYSTANDER = 10, 9  # the slot that every field names where it does not apply


@attrs.frozen
class Piece:
    """One sequence's rows in a step."""

    sequence: int
    start: int
    end: int
    source: int
    target: int
    snapshots: dict = attrs.field(factory=dict)  # a slot for the state after so many tokens
    repeats: bool = False


@attrs.frozen
class Layer:
    inputs: int
    outputs: int
    state: tuple
    apply: Callable  # (backend, out, rows, layout, states)


def convolution(channels=70, taps=4):
    weights = torch.randn(taps, channels)

    def apply(backend, out, rows, layout, states):
        backend.convolve(out, rows[:, 2:-3], weights, layout, states)

    return Layer(channels + 5, channels, (taps, channels), apply)


def delta_net(key_heads=2, value_heads=4, key_size=24, value_size=40):
    # From heads that forget nothing to heads that forget everything.
    rates, biases = -torch.logspace(-2, 1.5, value_heads), torch.randn(value_heads)
    biases[-1] = 100  # where a naive softplus overflows
    heads = {"key_heads": key_heads, "value_heads": value_heads}
    rule = DeltaRule(**heads, key_size=key_size, value_size=value_size, rates=rates, biases=biases)
    width = 2 * key_heads * key_size + value_heads * value_size

    def apply(backend, out, rows, layout, states):
        backend.delta_rule(out, rows[:, :width].clone(), rows[:, width:], rule, layout, states)

    state = value_heads, key_size, value_size
    return Layer(width + 2 * value_heads, value_heads * value_size, state, apply)


def layout_with_states(pieces, padding=0):
    spans = [(piece.sequence, piece.start, piece.end) for piece in pieces]
    spare = 1 + max(piece.sequence for piece in pieces)
    tables = [list(range(max(piece.end for piece in pieces)))] * spare + [[0]] * padding
    layout = layout_of(spans + [(spare + row, 0, 1) for row in range(padding)], tables)
    rows = [
        (
            piece.source if at == piece.start else BYSTANDER,
            piece.target if at == piece.end - 1 else BYSTANDER,
            piece.snapshots.get(at + 1, -1),
            int(piece.repeats),
        )
        for piece in pieces
        for at in range(piece.start, piece.end)
    ]
    starts = layout.span_starts.clamp(max=len(rows))
    columns = map(indices, zip(*rows, *[(BYSTANDER,) * 3 + (0,)] * padding, strict=True))
    names = "sources", "targets", "snapshots", "repeats"
    slots = StateSlots(**dict(zip(names, columns, strict=True)))
    return attrs.evolve(layout, span_starts=starts, states=slots)


def run_steps(backend, layer, sequences, steps, padding=0):
    """Each step's outputs for each of its pieces, and then the states. Slots start as NaN."""
    states, outputs = poisoned(SLOTS, *layer.state), []
    states[BYSTANDER] = 7
    for step in steps:
        parts = [sequences[piece.sequence][piece.start : piece.end] for piece in step]
        rows = torch.cat([*parts, poisoned(padding, layer.inputs)])
        out = poisoned(len(rows), layer.outputs)
        layer.apply(backend, out, rows, layout_with_states(step, padding), states)
        outputs.append(out[: len(rows) - padding].split([len(part) for part in parts]))
    return outputs, states


STEPS = [
    [Piece(0, 0, 37, -1, 3, {16: 5, 32: 6}), Piece(1, 0, 1, -1, 0), Piece(2, 0, 2, -1, 1, {2: 7})],
    # In place, into another slot, and from a snapshot that two sequences share.
    [Piece(1, 1, 3, 0, 0), Piece(0, 37, 70, 3, 2, {48: 8}), Piece(0, 16, 17, 5, 4)],
    [Piece(0, 32, 35, 6, 3), Piece(0, 32, 33, 6, 5), Piece(2, 1, 2, 7, 1, repeats=True)],
    # Every sequence has one row.
    [Piece(2, 2, 3, 1, 1), Piece(0, 69, 70, 2, 2, repeats=True), Piece(1, 3, 4, 0, 4, {4: 6})],
    [Piece(1, 0, 1, -1, 0), Piece(0, 47, 48, 8, 3, {48: 7}, repeats=True)],
]


def check_recurrence(kernels, layer, padding=2):
    sequences = [torch.randn(length, layer.inputs) for length in (70, 4, 3)]
    agree(kernels, lambda backend: run_steps(backend, layer, sequences, STEPS, padding))


def check_same_bits(kernels, layer):
    """Whatever way a row is reached, it gives the bits that it has in its whole sequence, alone."""
    sequences = [torch.randn(length, layer.inputs) for length in (70, 4, 3)]
    alone = [[Piece(index, 0, len(rows), -1, index)] for index, rows in enumerate(sequences)]
    expected, last_states = run_steps(kernels, layer, sequences, alone)
    outputs, states = run_steps(kernels, layer, sequences, STEPS, padding=1)
    for step, parts in zip(STEPS, outputs, strict=True):
        for piece, part in zip(step, parts, strict=True):
            assert torch.equal(part, expected[piece.sequence][0][piece.start : piece.end]), piece
    assert torch.equal(states[[2, 4, 1]], last_states[:3])
