"""What only a card with many processors does: splitting keys and inputs, and FP8 products."""

import copy
import logging
from functools import partial

import attrs
import pytest
import torch
import triton

import triolet
from tests.kernels.gpu import launches
from tests.support import kernel_cases as cases
from tests.support import kernel_cases_attention as variants
from tests.support.checkpoints import save_tiny
from tests.support.kernel_cases import PLAIN, agree, indices, layout_of, poisoned
from tests.support.on_device import OnDevice
from tests.support.oracle import INTERPRETER
from tests.support.packed import FORMATS, save_packed
from triolet.kernels.gpu import attention_tiles, backend, fp8, matmul_tiles, routing
from triolet.kernels.gpu.card import Card, card_of
from triolet.kernels.gpu.workspace import Workspace
from triolet.kernels.interface import Attention, Routing, RoutingRule
from triolet.kernels.plain import round_to_fp8
from triolet.model.quantization.formats import read_format
from triolet.model.runtime import selfcheck

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CAPABILITY = card_of(DEVICE).capability if DEVICE.type == "cuda" else 90
needs_fp8 = pytest.mark.skipif(CAPABILITY < 89, reason="this card has no FP8")


def kernels_with(processors, fixed=False, workspace=2**22):
    torch.manual_seed(0)
    kernels = backend.TritonKernels(DEVICE, torch.float32, fixed, Card(CAPABILITY, processors))
    kernels.workspace = Workspace(DEVICE, workspace)
    kernels.workspace.block.fill_(255)  # NaN in every type
    return kernels


@pytest.fixture
def grids(monkeypatch):
    """Each launch's kernel and grid."""
    made, launcher = [], triton.runtime.KernelInterface.__getitem__

    def recorded(kernel, grid):
        made.append((kernel.__name__, grid))
        return launcher(kernel, grid)

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", recorded)
    return made


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a few dozen keys are enough to split."""

    def tiles(*given):
        usual = attention_tiles.default_tiles(*given)
        smaller = partial(attrs.evolve, keys=16, fewest_keys=16, warps=4)
        return attention_tiles.AttentionTiles(smaller(usual.short), smaller(usual.tall, lines=32))

    monkeypatch.setattr(backend, "default_tiles", tiles)


def attend_padded(kernels, spans, attention, padding=3):
    """`spans` are (start, end). The padding's rows are NaN, and must stay so."""
    counts = [-(-end // 16) for _, end in spans]
    tables = [part.tolist() for part in (torch.randperm(sum(counts)) + 1).split(counts)]
    real = layout_of([(index, *span) for index, span in enumerate(spans)], tables)
    rows, zeros = len(real.positions), indices([0] * padding)
    padded = attrs.evolve(
        real,
        positions=torch.cat([real.positions, zeros]),
        table_starts=torch.cat([real.table_starts, zeros]),
        span_starts=torch.cat([real.span_starts, zeros[1:] + rows]),
        max_length=1024,
    )
    cache = PLAIN.new_cache(sum(counts) + 1, attention, torch.float32)
    written = layout_of([(index, 0, end) for index, (_, end) in enumerate(spans)], tables).slots
    for half in (cache.keys, cache.values):
        half[:] = torch.nan
        half[written] = torch.randn(half[written].shape)
    qkv = poisoned(rows + padding, (attention.heads + 2 * attention.kv_heads) * attention.head_size)
    qkv[:rows].normal_()
    ours, expected = poisoned(2, rows + padding, attention.heads * attention.head_size)
    PLAIN.attend(expected[:rows], qkv[:rows], attention, real, cache)
    moved = type(cache)(cache.keys.to(DEVICE), cache.values.to(DEVICE))
    OnDevice(kernels).attend(ours, qkv, attention, padded, moved)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


def attention_of(heads=3, kv_heads=1, **rest):
    return Attention(heads=heads, kv_heads=kv_heads, head_size=24, scale=0.2, **rest)


def splits_made(kernels):
    """Whether any partial result was written."""
    return bool((kernels.workspace.block != 255).any())


@pytest.mark.parametrize(
    ("processors", "spans", "attention"),
    [
        # More splits than are merged at once.
        (10, [(299, 300)], attention_of()),
        # One long sequence in a batch of more than 32.
        (1, [*[(0, 1)] * 20, (199, 200), *[(1, 2)] * 13], attention_of()),
        # Decoding, verifying and prefill, with more items than programs.
        (2, [(99, 100), (0, 12), (90, 95), *[(3, 4)] * 6, (150, 161)], attention_of(6, 2)),
        # Some splits are wholly hidden from some rows, by the window or by causality.
        (8, [(10, 45), (120, 121)], attention_of(window=40, soft_cap=2.0)),
    ],
    ids=["alone", "batch", "mixed", "window"],
)
def test_split_keys_among_rows_of_padding(processors, spans, attention, small_tiles):
    kernels = kernels_with(processors * attention.kv_heads)
    attend_padded(kernels, spans, attention)
    assert splits_made(kernels)


def test_split_keys_of_a_quantized_latent_cache(small_tiles):
    kernels = kernels_with(4)
    variants.check_variant(OnDevice(kernels), "latent", torch.float8_e4m3fn, variants.FEW_STEPS)
    assert splits_made(kernels)


def test_heads_that_overfill_a_tile_are_split_among_programs_and_a_sink_counts_once(monkeypatch):
    sizes = {"lines": 16, "keys": 16, "warps": 4, "stages": 2, "waves": 1, "fewest_keys": 16}
    tiles, kernels = [attention_tiles.AttentionTile(**sizes)] * 2, kernels_with(16)
    monkeypatch.setattr(backend, "default_tiles", lambda *_: attention_tiles.AttentionTiles(*tiles))
    attend_padded(kernels, [(40, 41), (3, 5)], attention_of(40, 2, sinks=torch.randn(40)))
    assert splits_made(kernels)


def test_a_long_prefill_chunk_is_split_unless_fixed(small_tiles):
    for fixed in (False, True):
        kernels = kernels_with(2, fixed)
        attend_padded(kernels, [(90, 98)], attention_of())
        assert splits_made(kernels) != fixed


def test_a_mixed_step_launches_few_programs_and_its_scratch_is_bounded(grids, monkeypatch):
    kernels = launches.kernels_for(90, torch.bfloat16)
    monkeypatch.setattr(type(fp8._round_rows), "run", lambda *_, **__: None)
    scratches = []
    scratch = kernels.workspace.scratch
    monkeypatch.setattr(
        kernels.workspace, "scratch", lambda: scratches.append(scratch()) or scratches[-1]
    )
    for rows in (256, 8192):
        grids.clear()
        launches.run_attention(kernels, 32, 8, 128, rows)
        short, tall = (x * y for name, (x, y) in grids if name == "_attend")
        assert short <= 4 * 132
        assert tall <= rows // 32 * 8 + 2 * 132
    assert all(2**20 < each.used < 40 * 2**20 for each in scratches)


def names(grids):
    return {name for name, _ in grids}


@pytest.mark.parametrize("form", ["int4", "stored-fp8", "stored-int4-ordered"])
def test_split_inputs(form, grids, monkeypatch):
    monkeypatch.setattr(matmul_tiles, "FEWEST_INPUTS", 64)
    kernels = OnDevice(kernels_with(8))
    cases.check_matmul(kernels, form, 3, outputs=70, inputs=300)
    assert "_sum_splits" in names(grids)
    grids.clear()
    cases.check_experts(kernels, form, 2, experts=3, hidden=140, inner=20)
    assert "_sum_splits" in names(grids)
    grids.clear()
    cases.check_matmul(OnDevice(kernels_with(8, fixed=True)), form, 3, outputs=70, inputs=300)
    assert names(grids) == {"_matmul"}


@pytest.mark.parametrize("form", [*cases.ROUNDING_FORMS, *cases.STORED_FORMS])
def test_many_rows_are_multiplied_by_dequantized_slabs(form, grids):
    kernels = OnDevice(kernels_with(1, workspace=128 * 140 * 4))
    cases.check_matmul(kernels, form, matmul_tiles.MOST_FUSED_ROWS + 1, outputs=150, inputs=140)
    assert [name for name, _ in grids] == ["_dequantize"] * 2


def test_rounding_to_fp8_gives_the_bits_of_torch():
    every = torch.arange(2**15, dtype=torch.int16).view(torch.bfloat16).float()
    values = every[(every > 2**-12) & (every < 256)]  # with every tie, and all subnormal codes
    x = torch.cat([values, -values]) * torch.tensor([[1], [2**-40], [3e20], [0], [1e-37]])
    codes, scales = fp8.round_rows(x.to(DEVICE), Workspace(DEVICE, 2**20).scratch())
    rounded = (codes.float() * scales[:, None]).cpu()
    assert torch.equal(rounded[:, : x.shape[1]], round_to_fp8(x))
    assert not rounded[:, x.shape[1] :].any()
    assert (rounded[0, : x.shape[1]] - x[0]).norm() < 0.03 * x[0].norm()


@needs_fp8
@pytest.mark.parametrize("group", [128, 999])
def test_products_in_fp8(group, monkeypatch):
    def random_weight(form, outputs, inputs, _=None, usual=cases.random_weight):
        return attrs.evolve(usual(form, outputs, inputs, group), fp8_inputs=True)

    monkeypatch.setattr(cases, "random_weight", random_weight)
    monkeypatch.setattr(matmul_tiles, "FEWEST_INPUTS", 128)
    kernels = OnDevice(kernels_with(2))
    kernels.tolerance = 2e-2 if DEVICE.type == "cuda" else 0  # a card sums FP8 in fewer bits
    cases.check_matmul(kernels, "stored-fp8", 3, outputs=70, inputs=300)
    cases.check_experts(kernels, "stored-fp8", 5, experts=3, hidden=140, inner=20)
    x, out = torch.randn(3, 64), poisoned(3, 32)
    x[1, 37] = torch.nan
    kernels.matmul(out, x, kernels.pack(random_weight("stored-fp8", 32, 64)))
    assert out.isnan().sum(dim=1).tolist() == [0, 32, 0]


@needs_fp8
@pytest.mark.parametrize(("format", "rounds"), [("fp8-whole", True), ("w8-float", False)])
async def test_only_a_checkpoint_made_for_it_has_its_inputs_rounded_and_passes_the_self_check(
    format, rounds, tmp_path, grids, monkeypatch, caplog
):
    monkeypatch.setattr(backend, "card_of", lambda _: Card(CAPABILITY, 1))
    monkeypatch.setattr(selfcheck, "LENGTHS", (2,))
    monkeypatch.setattr(selfcheck, "check_replay", lambda _: None)
    caplog.set_level(logging.INFO)
    save_packed(folder := save_tiny(tmp_path / "model"), format)
    async with triolet.open_engine(folder, **INTERPRETER):
        assert ("_round_rows" in names(grids)) == ("rounded to FP8" in caplog.text) == rounds


@pytest.mark.parametrize(("kind", "rounds"), [("float", True), ("int", False)])
def test_compressed_tensors_must_declare_fp8_inputs(kind, rounds):
    config = copy.deepcopy(FORMATS["w8-float"][0])
    config["config_groups"]["group_0"]["input_activations"] = {"type": kind, "num_bits": 8}
    assert read_format(config).fp8_inputs == rounds


def routed(kernels, scores, chosen=3):
    rows, experts = scores.shape
    out = Routing(
        experts=indices([[-1] * chosen] * rows),
        weights=poisoned(rows, chosen),
        pairs=indices([-1] * (rows * chosen)),
        starts=indices([-1] * (experts + 1)),
    )
    kernels.route(out, scores, RoutingRule(renormalise=True))
    return out


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about infinities
def test_any_scores_give_distinct_experts_and_leave_other_rows_alone(monkeypatch):
    monkeypatch.setattr(routing, "PAIRS_TILE", 16)
    monkeypatch.setattr(routing, "SCORES_TILE", 32)
    kernels, scores = OnDevice(kernels_with(1)), torch.randn(14, 5).round()
    scores[1], scores[2], scores[3], scores[4, 3] = torch.nan, -torch.inf, torch.inf, torch.nan

    def run(backend):
        out = routed(backend, scores)
        return out.experts, out.pairs, out.starts, out.weights[5:]

    experts, *_ = agree(kernels, run)
    assert all(len(set(row) & set(range(5))) == 3 for row in experts.tolist())
