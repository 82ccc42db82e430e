"""How memory is shared out among the KV pool, the windows' blocks and the recurrent states."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from triolet.kernels.interface import BLOCK_SIZE, Attention
from triolet.model.errors import LoadError
from triolet.model.networks.network import RecurrentState
from triolet.model.options import ModelOptions
from triolet.model.runtime.interface import Capacity
from triolet.model.runtime.pools import CacheBytes, fit_pools
from triolet.model.runtime.sizing import default_cpu_pool
from triolet.scheduler.batch import Limits
from triolet.scheduler.state_slots import SLOTS_TO_START
from triolet.scheduler.window_blocks import fewest_window_blocks

MIB, GIB = 2**20, 2**30


def attention(window=None):
    return Attention(heads=8, kv_heads=4, head_size=256, scale=1.0, window=window)


STATE = RecurrentState(((3, 6144), (16, 128, 128)))


def on_cpu(available):
    return lambda demand: (
        min(demand.running, default_cpu_pool(available, demand.context)),
        available,
    )


def fit(specs, budget, dtype=torch.float16, context=131_072, **options):
    """`budget` is all that there is, as on a GPU, or a function of the demand."""
    options = ModelOptions(**options)
    limits = Limits(1, BLOCK_SIZE, options.max_num_seqs or 64, 64, 0, 0.0)
    capacity = Capacity(
        limits=limits,
        vocab_size=100,
        max_model_len=options.max_model_len or context,
        max_num_batched_tokens=512,
        overlaps=False,
        step_seconds=None,
    )
    share = budget if callable(budget) else lambda demand: (budget, budget)
    return fit_pools(specs, dtype, capacity, options, share)


@given(
    full=st.integers(0, 8),
    sliding=st.integers(0, 30),
    recurrent=st.integers(0, 30),
    window=st.sampled_from([20, 128, 1024, 4096]),
    context=st.sampled_from([512, 8192, 262_144]),
    budget=st.integers(512 * MIB, 80 * GIB),
)
def test_default_pools_fit_the_budget_and_let_one_sequence_finish(
    full, sliding, recurrent, window, context, budget
):
    specs = [attention()] * full + [attention(window)] * sliding + [STATE] * recurrent
    fitted = fit(specs, budget, context=context)
    limits, each = fitted.limits, CacheBytes.of(specs, torch.float16, fitted.max_model_len)
    assert each.total_for(limits) <= budget
    assert limits.num_blocks * BLOCK_SIZE >= fitted.max_model_len >= min(context, 512)
    if limits.window:
        fewest = min(limits.num_blocks, fewest_window_blocks(window, BLOCK_SIZE))
        assert limits.num_window_blocks >= fewest
    assert bool(limits.window) == bool(sliding and window < fitted.max_model_len)
    if recurrent:
        assert limits.num_states > limits.max_num_seqs + SLOTS_TO_START


def test_windows_let_the_same_memory_hold_a_far_longer_context():
    whole = fit([attention()] * 30, 2 * GIB)
    windowed = fit([attention()] * 5 + [attention(1024)] * 25, 2 * GIB)
    assert windowed.max_model_len > 2 * whole.max_model_len


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_quantized_cache_holds_twice_the_tokens_less_its_scales(dtype):
    blocks = [fit([attention()] * 30, GIB, each).limits.num_blocks for each in (torch.half, dtype)]
    assert blocks[1] / blocks[0] == pytest.approx(2 * 256 / 260, abs=0.01)


def test_large_states_lower_the_default_number_of_sequences_but_not_a_chosen_one():
    specs = [attention()] * 6 + [STATE] * 18
    assert fit(specs, GIB).limits.max_num_seqs < 32
    assert fit(specs, GIB, max_num_seqs=32).limits.max_num_seqs == 32
    with pytest.raises(LoadError, match=r"recurrent states needs .* --max-num-seqs"):
        fit(specs, GIB, max_num_seqs=64)


def test_the_states_of_many_sequences_do_not_take_the_context_while_memory_is_left():
    specs = [attention()] * 3 + [STATE] * 18
    fitted = fit(specs, on_cpu(16 * GIB), max_num_seqs=256)
    assert (fitted.limits.max_num_seqs, fitted.max_model_len) == (256, 131_072)


def test_a_context_that_chosen_states_have_lowered_names_their_flag(caplog):
    fit([attention()] * 6 + [STATE] * 18, GIB, max_num_seqs=46)
    assert "a lower --max-num-seqs" in caplog.text


@pytest.mark.parametrize(
    ("full", "sliding", "window"), [(6, 6, 128), (5, 29, 1024), (20, 99, 1024)]
)
def test_a_cpu_with_memory_to_spare_holds_a_whole_context_beside_windows(full, sliding, window):
    specs = [attention()] * full + [attention(window)] * sliding
    assert fit(specs, on_cpu(64 * GIB)).max_model_len == 131_072


def test_a_model_with_only_windows_keeps_its_context_whatever_is_left_over():
    specs = [attention(4096)] * 32
    each = CacheBytes.of(specs, torch.float16, 131_072)
    assert fit(specs, each.total(1000, 1000, 0)).max_model_len == 131_072


@pytest.mark.parametrize("flag", ["max_model_len", "kv_cache_tokens"])
@pytest.mark.parametrize("others", [[attention(1024)] * 25, [STATE] * 18], ids=["window", "state"])
def test_the_other_pools_make_room_for_a_chosen_size(flag, others):
    fitted = fit([attention()] * 5 + others, 3 * GIB, **{flag: 131_072})
    assert fitted.max_model_len == 131_072
