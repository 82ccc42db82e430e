"""The made-up models that the parts run, and how they are opened."""

import json
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
TINY = QWEN3_8B | {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 2048,
}
# What each family's tiny config needs to have the heads and the router of a real model.
REAL_HEADS = {
    # Qwen3.5-35B-A3B
    "qwen3_5_moe": {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"num_experts": 256, "num_experts_per_tok": 8},
    # gpt-oss-120b
    "gpt_oss": {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
    | {"sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4},
    "deepseek_v3": {"num_attention_heads": 128, "num_key_value_heads": 128, "kv_lora_rank": 512}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8},
    # Gemma 4 26B-A4B
    "gemma4_moe": {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256}
    | {"num_global_key_value_heads": 2, "global_head_dim": 512, "sliding_window": 1024}
    | {"num_experts": 128, "top_k_experts": 8},
}


def real_heads_of(name):
    return {"hidden_size": 512, "initializer_range": 0.04} | REAL_HEADS[name]


def device_of(rehearsal):
    return "cpu" if rehearsal else "cuda"


def on_triton(rehearsal):
    """Engine options that fail, and never fall back, if the Triton kernels cannot run."""
    if not rehearsal:
        return {"kernels": "triton", "device": "cuda"}
    if find_spec("psutil") is None:  # a card gives its own figure, without it
        from triolet.model.runtime import machine

        machine.available_memory = lambda: 2**32
    return {"kernels": "triton", "device": "cpu", "max_num_seqs": 4, "max_num_batched_tokens": 32}


@contextmanager
def open_backend(rehearsal):
    """The Triton back end as an engine would get it, in bfloat16 on a card."""
    import torch

    from triolet.model.networks.families import describe
    from triolet.model.options import ModelOptions
    from triolet.model.parallel.membership import Membership
    from triolet.model.runtime import backends

    options = ModelOptions(**on_triton(rehearsal))
    with backends.open_backend(options, Membership(), describe(TINY), torch.bfloat16) as backend:
        yield backend


@contextmanager
def dummy_checkpoint(config, *, tokenizer=False):
    """A folder for `load_format="dummy"`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        if tokenizer:
            _word_tokenizer(config["vocab_size"]).save_pretrained(folder)
        yield folder


def _word_tokenizer(vocab_size):
    """The byte tokenizer with a word for every other id, so that each token has text to send."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    from tests.support.tokenizer import byte_tokenizer

    small = byte_tokenizer()
    described = json.loads(small.backend_tokenizer.to_str())
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    added = enumerate(islice(words, vocab_size - len(small)), len(small))
    described["model"]["vocab"] = small.get_vocab() | {word: token for token, word in added}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(described)),
        eos_token=small.eos_token,
        chat_template=small.chat_template,
    )


def random_prompt(chance, config, length):
    return chance.choices(range(config["vocab_size"]), k=length)
