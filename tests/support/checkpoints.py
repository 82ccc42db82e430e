"""Tiny random checkpoints, saved by transformers, which is also the oracle for them."""

from tests.support.tokenizer import EOS, VOCAB_SIZE, byte_tokenizer

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}


def save_tiny(folder, model_type="llama", *, dtype="bfloat16", shard_size="1GB", **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | config))
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at one and biases at zero, which hides faults
                parameter += 0.2 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder
