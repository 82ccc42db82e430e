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


def auto_class(config):
    import transformers

    is_wrapper = "vision_config" in config.sub_configs
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if is_wrapper else 'CausalLM'}")


def save_tiny(folder, model_type="llama", *, dtype="bfloat16", shard_size="1GB", **config):
    import torch
    from transformers import AutoConfig

    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        settings = AutoConfig.for_model(model_type, **TINY | config)
        model = auto_class(settings).from_config(settings)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at one and biases at zero, which hides faults
                parameter += 0.2 * torch.randn_like(parameter)
        for name, tensor in model.state_dict().items():
            if name.endswith("gate_up_proj_bias"):  # some must reach gpt-oss's clamp, at 7
                tensor[:, :8] += torch.tensor([7, 0, 0, 7, 2, -7, 1, -1])
            elif name.endswith(
                ("_proj_bias", "correction_bias", "layer_scalar")
            ):  # and so do these
                tensor += 0.2 * torch.randn_like(tensor)
            elif name.endswith("A_log"):  # a state must last for many tokens to be tested
                tensor -= 4.5
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder
