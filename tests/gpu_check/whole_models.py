"""Whole models against transformers: every family, an 8B model's width, and 32k of context."""

import tempfile
from functools import partial
from pathlib import Path

import torch
import trio

import triolet
from tests.gpu_check import reference
from tests.gpu_check.models import (
    QWEN3_8B,
    REAL_HEADS,
    TINY,
    device_of,
    on_triton,
    real_heads_of,
)
from tests.gpu_check.report import REPORT
from tests.support.checkpoints import save_tiny
from tests.support.families import FAMILIES, save_family
from tests.support.oracle import assert_matches_reference, load_reference, random_prompts

# Prompts are chunked and pass every window, and there are few graphs to capture.
SMALL = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 29}
SMALL |= {"kv_cache_tokens": 1024}
REHEARSED = ("gemma3", "qwen3_moe")  # the test suite runs every family in the interpreter
# These, and no others, are in the stage `families`.
NEWER = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "gpt_oss", "deepseek_v3", "gemma4", "gemma4_moe")
NEWER += ("glm4_moe", "qwen2_moe", "smollm3", "ministral3")


def _names(rehearsal, newer):
    if rehearsal:
        return NEWER[:1] if newer else REHEARSED
    return [name for name in FAMILIES if (name in NEWER) == newer]


def families_in_float32(rehearsal, newer=False):
    """The same greedy tokens, and every logprob as close as on a CPU."""
    prompts, max_tokens = random_prompts([35] if rehearsal else [45, 3, 17]), 2 if rehearsal else 8

    async def check(folder):
        options = on_triton(rehearsal) | SMALL | {"dtype": "float32"}
        async with triolet.open_engine(folder, **options) as engine:
            oracle = load_reference(folder)
            return await assert_matches_reference(engine, oracle, prompts, max_tokens)

    for name in _names(rehearsal, newer):
        with REPORT.case(name) as figures, tempfile.TemporaryDirectory() as folder:
            figures["largest_error"] = trio.run(check, save_family(Path(folder), name))
    return REPORT.figures


def families_in_half(rehearsal, newer=False):
    lengths, max_tokens = ([35, 3], 6) if rehearsal else ([90, 3, 45, 17], 32)
    for name in _names(rehearsal, newer):
        with REPORT.case(name) as figures, tempfile.TemporaryDirectory() as folder:
            save_family(Path(folder), name)
            dtype = "float16" if FAMILIES[name][1].get("dtype") == "float16" else "bfloat16"
            options = SMALL | {"dtype": dtype}
            _check(figures, folder, random_prompts(lengths), max_tokens, options, rehearsal)
    return REPORT.figures


newer_in_float32 = partial(families_in_float32, newer=True)
newer_in_half = partial(families_in_half, newer=True)


def real_heads(rehearsal):
    """The heads and routers of real models, with prompts that pass a window and many chunks."""
    lengths, max_tokens = ([20, 1], 2) if rehearsal else ([1900, 700, 1, *range(5, 100, 9)], 24)
    options = {"max_model_len": 2048, "kv_cache_tokens": 16384, "dtype": "bfloat16"}
    options |= {} if rehearsal else {"max_num_seqs": 16, "max_num_batched_tokens": 512}
    for name in ["gpt_oss"] if rehearsal else REAL_HEADS:
        with REPORT.case(name) as figures, tempfile.TemporaryDirectory() as folder:
            model_type, config = FAMILIES[name]
            save_tiny(folder, model_type, **config | ({} if rehearsal else real_heads_of(name)))
            context = {"max_model_len": 64} if rehearsal else {}
            prompts = random_prompts(lengths)
            _check(figures, folder, prompts, max_tokens, options | context, rehearsal)
    return REPORT.figures


def wide(rehearsal):
    """Four layers of Qwen3-8B with its whole vocabulary, and over 32 sequences in a step."""
    config = TINY if rehearsal else QWEN3_8B | {"num_hidden_layers": 4, "initializer_range": 0.02}
    lengths = [20, 1, 5] if rehearsal else [1500, 700, 1, *range(5, 200, 5)]
    options = {"max_model_len": 2048, "kv_cache_tokens": 16384}
    options |= {} if rehearsal else {"max_num_seqs": 64, "max_num_batched_tokens": 2048}
    return _check_config(config, lengths, 4 if rehearsal else 24, options, rehearsal)


def long(rehearsal):
    """Heads of 128, and one sequence that fills the context."""
    context, max_tokens = (96, 6) if rehearsal else (32768, 64)
    config = TINY | {"head_dim": 128, "max_position_embeddings": context, "num_hidden_layers": 2}
    if rehearsal:
        reference.CHUNK = 40
    else:
        config |= {"hidden_size": 512, "intermediate_size": 1024, "initializer_range": 0.05}
        config |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    options = {"max_model_len": context, "kv_cache_tokens": context, "max_num_seqs": 4}
    return _check_config(config, [context - max_tokens], max_tokens, options, rehearsal)


def _check_config(config, lengths, max_tokens, options, rehearsal):
    with REPORT.case("logprob errors") as figures, tempfile.TemporaryDirectory() as folder:
        with torch.device(device_of(rehearsal)):  # a CPU takes long to draw billions of weights
            save_tiny(folder, **config)
        torch.cuda.empty_cache()
        prompts = random_prompts(lengths, config["vocab_size"])
        _check(figures, folder, prompts, max_tokens, options | {"dtype": "bfloat16"}, rehearsal)
    return REPORT.figures


def _check(figures, folder, prompts, max_tokens, options, rehearsal):
    # The interpreter multiplies bfloat16 wrongly.
    options = on_triton(rehearsal) | options | ({"dtype": "float16"} if rehearsal else {})
    replies = trio.run(reference.generate, folder, prompts, max_tokens, options)
    assert {len(reply.token_ids) for reply in replies} == {max_tokens}
    reference.compare(figures, folder, prompts, replies, options["dtype"], device_of(rehearsal))
