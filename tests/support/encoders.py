"""Tiny random embedders, rerankers and classifiers. sentence-transformers is their oracle."""

import random
import string
from functools import cache

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLS, PAD, SEP, UNKNOWN = range(4)
PIECES = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *string.ascii_lowercase, ":"]
PIECES += [f"##{letter}" for letter in string.ascii_lowercase]
POSITIONS = 130

_BERT = {
    "vocab_size": len(PIECES),
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": POSITIONS,
    "initializer_range": 0.15,
    "pad_token_id": PAD,
}
_OWN = {
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "distilbert": {"hidden_dim": 80},
    "modernbert": {
        "num_hidden_layers": 3,
        "global_attn_every_n_layers": 2,
        "local_attention": 12,
        "classifier_pooling": "mean",
        **dict.fromkeys(["bos_token_id", "cls_token_id"], CLS),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], SEP),
    },
}
FAMILIES = ["bert", *_OWN]


@cache
def letter_tokenizer(typed):
    """As BERT's, with a token for each letter."""
    from transformers import PreTrainedTokenizerFast

    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{f"{kind}_token": f"[{kind.upper()}]" for kind in ("cls", "pad", "sep", "unk")},
        model_max_length=POSITIONS - 2,
        model_input_names=["input_ids", *["token_type_ids"] * typed, "attention_mask"],
    )


def texts_of(*lengths, seed=0):
    """Each has so many tokens, besides the special ones."""
    chance = random.Random(seed)
    return [" ".join(chance.choices(string.ascii_lowercase, k=length)) for length in lengths]


def save_encoder(folder, model_type="bert", labels=None, **config):
    """With `labels`, it ends in a classifier."""
    import torch
    import transformers

    config = _BERT | _OWN.get(model_type, {}) | config
    if model_type == "distilbert":
        del config["intermediate_size"]
    kind = transformers.AutoModel
    if labels is not None:
        kind = transformers.AutoModelForSequenceClassification
        config["id2label"] = dict(enumerate(labels))
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = kind.from_config(transformers.AutoConfig.for_model(model_type, **config))
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at one and biases at zero, which hides faults
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    letter_tokenizer(typed=model_type == "bert").save_pretrained(folder)
    return folder


def add_modules(folder, build, **settings):
    """Has sentence-transformers put `build(modules)` after the model, and write its own files."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [modules.Transformer(str(folder)), *build(modules)]
    SentenceTransformer(modules=layers, **settings).save(str(folder), create_model_card=False)
    return folder


def reference_vectors(model, texts, **keywords):
    import torch
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(str(model), model_kwargs={"dtype": torch.float32})
    return reference.encode(texts, batch_size=1, show_progress_bar=False, **keywords)


def reference_scores(model, inputs, **keywords):
    import torch
    from sentence_transformers import CrossEncoder

    reference = CrossEncoder(str(model), model_kwargs={"dtype": torch.float32})
    return reference.predict(inputs, batch_size=1, show_progress_bar=False, **keywords)


def reference_probabilities(model, texts):
    """Of each label, by its name."""
    from transformers import pipeline

    found = pipeline("text-classification", str(model), top_k=None)(texts)
    return [{each["label"]: each["score"] for each in labels} for labels in found]
