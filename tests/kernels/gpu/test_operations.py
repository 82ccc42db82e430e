"""Gates, routing rules, the variants of attention and recurrences, against plain torch."""

import os
from functools import partial
from itertools import product

import attrs
import pytest
import torch

from tests.support import kernel_cases_attention as attention
from tests.support import kernel_cases_recurrence as recurrence
from tests.support import kernel_cases_rowwise as rowwise
from tests.support.kernel_cases import PLAIN, agree, layout_of
from tests.support.on_device import OnDevice
from triolet.kernels.gpu import convolution, delta_rule
from triolet.kernels.gpu.backend import TritonKernels
from triolet.kernels.interface import KV_CODES, Attention

HAS_GPU = torch.cuda.is_available()
FULL, HALF, BFLOAT = "triton-float32", "triton-float16-fixed", "triton-bfloat16"
INT8, FP8 = KV_CODES
LAYERS = ["convolution", "delta rule"]
TINY_DELTA_NET = partial(recurrence.delta_net, 1, 2, 8, 8)
# The interpreter is slow. It gets a sample, and the families' tests have the other variants.
EVERY_VARIANT = HAS_GPU or "TRIOLET_EVERY_VARIANT" in os.environ
DELTA_NET = recurrence.delta_net if EVERY_VARIANT else partial(recurrence.delta_net, 1, 2, 24, 40)
on_triton = pytest.mark.parametrize("kernels", [FULL, *[BFLOAT] * HAS_GPU], indirect=True)


@on_triton
def test_activations_gates_and_sums(kernels):
    rowwise.check_activate(kernels)
    rowwise.check_add(kernels)
    for activation in rowwise.ACTIVATIONS:
        rowwise.check_gate(kernels, activation)


@pytest.mark.parametrize("kernels", [FULL], indirect=True)
@pytest.mark.parametrize("rule", rowwise.ROUTING_RULES)
def test_routing(kernels, rule):
    rowwise.check_route(kernels, rule)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN
@pytest.mark.parametrize("kernels", [FULL], indirect=True)
def test_a_row_of_padding_gets_distinct_experts_from_groups(kernels):
    scores = torch.randn(4, 42)
    scores[0], scores[1], scores[2], scores[3, 9] = torch.nan, torch.inf, -torch.inf, torch.nan
    out = rowwise.run_route(kernels, scores, rowwise.routing_rule("groups", 42, True), 5)
    assert all(len(set(row) & set(range(42))) == 5 for row in out.experts.tolist())
    assert sorted(out.pairs.tolist()) == list(range(20))


ATTENTIONS = [(FULL, "sinks-window", None), (FULL, "latent", INT8), (HALF, "window", FP8)]
if EVERY_VARIANT:
    TYPES = [BFLOAT] if HAS_GPU else [FULL, HALF]
    ATTENTIONS = list(product(TYPES, attention.VARIANTS, [None, INT8, FP8]))


@pytest.mark.parametrize(("kernels", "variant", "kv"), ATTENTIONS, indirect=["kernels"], ids=str)
def test_attention(kernels, variant, kv):
    steps = attention.STEPS if EVERY_VARIANT else attention.FEW_STEPS
    attention.check_variant(kernels, variant, kv or kernels.dtype, steps)


@pytest.mark.parametrize("kernels", [FULL], indirect=True)
@pytest.mark.parametrize("kv", [INT8, FP8], ids=str)
def test_a_quantized_cache_has_the_codes_and_scales_of_torch(kernels, kv):
    layer = Attention(heads=1, kv_heads=1, head_size=500, scale=1.0)
    qkv = torch.randn(4, 1500) ** 3 * torch.tensor([[1], [1e-20], [0], [1]])
    qkv[3] = (torch.arange(1500) % 500 - 250) / 2  # with a scale of 1, every other one is a tie
    qkv[3, ::500] = KV_CODES[kv]
    stored = []
    for backend in (kernels, PLAIN):
        cache = backend.new_cache(1, layer, kv)
        backend.rotate_and_store(qkv.clone(), layer, layout_of([(0, 0, 4)], [[0]]), cache)
        stored.append([part.cpu().float()[:4] for part in attrs.astuple(cache)])
    torch.testing.assert_close(*stored, atol=0, rtol=0)


@on_triton
@pytest.mark.parametrize("layer", [recurrence.convolution, DELTA_NET], ids=LAYERS)
def test_recurrence(kernels, layer):
    recurrence.check_recurrence(kernels, layer())


@pytest.mark.skipif(not EVERY_VARIANT, reason="`make gpu-variants` runs it")
@pytest.mark.parametrize("kernels", [HALF], indirect=True)
@pytest.mark.parametrize("layer", [recurrence.convolution, TINY_DELTA_NET], ids=LAYERS)
def test_a_deterministic_recurrence_has_the_same_bits_however_it_is_cut(kernels, layer):
    recurrence.check_same_bits(kernels, layer())


@pytest.fixture(params=[torch.float16, *[torch.bfloat16] * HAS_GPU], ids=lambda t: f"triton-{t}")
def chunking(request):
    """Half precision with chunks, which --deterministic does without."""
    torch.manual_seed(0)
    return OnDevice(TritonKernels(torch.device("cuda" if HAS_GPU else "cpu"), request.param, False))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("layer", [recurrence.convolution, TINY_DELTA_NET], ids=LAYERS)
def test_sequences_that_share_a_chunk_and_a_program_keep_a_nan_to_themselves(
    chunking, layer, monkeypatch
):
    for module in (convolution, delta_rule):
        monkeypatch.setattr(module, "LONG_AT_ONCE", 2)
    layer, lengths = layer(), [20, 18, 1, 40, 17]
    sequences = [torch.randn(length, layer.inputs) for length in lengths]
    sequences[1][5:] = torch.nan
    step = [recurrence.Piece(index, 0, length, -1, index) for index, length in enumerate(lengths)]

    def run(backend):
        (outputs,), states = recurrence.run_steps(backend, layer, sequences, [step], padding=2)
        assert outputs[1][5:].isnan().all()
        return outputs[0], *outputs[2:], states[[0, 2, 3, 4]]

    agree(chunking, run)


def test_chunks_stay_exact_over_one_token_repeated(chunking):
    """Equal keys, full strength and no decay: where an inverse by a series would overflow."""
    layer = recurrence.delta_net(1, 2, 16, 16)
    rows = torch.randn(layer.inputs).repeat(130, 1)
    rows[:, -4:] = torch.tensor([9.0, 9.0, -20.0, -120.0])
    steps = [[recurrence.Piece(0, 0, 130, -1, 0)]]

    def run(backend):
        outputs, states = recurrence.run_steps(backend, layer, [rows], steps)
        return outputs, states[0]

    agree(chunking, run)
