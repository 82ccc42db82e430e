"""The config.json of each encoder, from a file's keys."""

from triolet.model.checkpoint.gguf.common import Config, read_layer_count
from triolet.model.checkpoint.gguf.rope import read_local_rope, read_rope
from triolet.model.checkpoint.gguf.settings import Settings


def bert(settings: Settings) -> Config:
    """DistilBERT and the RoBERTas too. The converter cuts off the positions that RoBERTa skips."""
    types = settings.header.tensors.get("token_types.weight")
    return _like_bert(settings) | {
        "model_type": "bert",
        "layer_norm_eps": settings.number("attention.layer_norm_epsilon"),
        "type_vocab_size": types.shape[0] if types and len(types.shape) > 1 else 1,
    }


def modern_bert(settings: Settings) -> Config:
    config = _like_bert(settings)
    layers, key = config["num_hidden_layers"], "attention.sliding_window_pattern"
    if isinstance(settings.get(key), list):
        slides = settings.each_layer(key, layers)
    else:  # unlike a decoder's, each run begins with its full layer
        slides = [index % settings.count(key, 3) for index in range(layers)]
    # The converter takes `norm_eps` for an RMS norm's, and some configs have no other.
    eps = settings.number("attention.layer_norm_rms_epsilon", 0, may_be_zero=True) or None
    settings.require("hidden_activation", "gelu", "silu", "relu", "gelu_pytorch_tanh", "gelu_new")
    head_size = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "model_type": "modernbert",
        "norm_eps": settings.number("attention.layer_norm_epsilon", eps),
        "hidden_activation": settings.get("hidden_activation", "gelu"),
        "norm_bias": settings.stores("token_embd_norm.bias"),
        "attention_bias": settings.stores("blk.0.attn_qkv.bias"),
        "mlp_bias": settings.stores("blk.0.ffn_up.bias"),
        "local_attention": settings.count("attention.sliding_window"),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "rope_parameters": {
            "full_attention": read_rope(settings, head_size),
            "sliding_attention": read_local_rope(settings),
        },
        # transformers warns if its defaults are outside the vocabulary.
        "cls_token_id": None,
        "sep_token_id": None,
    }


def _like_bert(settings: Settings) -> Config:
    hidden, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    vocabulary, _ = settings.shape("token_embd.weight")
    settings.check_shape("token_embd.weight", vocabulary, hidden)
    settings.require("attention.causal", False)
    settings.require("attention.head_count_kv", heads)
    for key in ("attention.key_length", "attention.value_length"):
        settings.require(key, hidden // heads)
    settings.ignore("vocab_size")
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": settings.count("feed_forward_length"),
        "num_hidden_layers": read_layer_count(settings),
        "num_attention_heads": heads,
        "max_position_embeddings": settings.count("context_length"),
    }
