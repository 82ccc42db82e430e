import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from triolet.model.checkpoint.gguf.pre_tokenizers import WORD_RULES
from triolet.model.checkpoint.gguf.tokenizer import build_tokenizer, end_tokens
from triolet.model.errors import LoadError
from triolet.server.text.vocabulary import Vocabulary

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, _, BYTE = range(1, 7)
TEXTS = [
    "",
    "Hello, world! It's 12345 o'clock.",
    "  two spaces\n\n\tand a tab \n",
    "Café naïve 你好 🦙 unaffable ###",
    "<|im_start|>user\nhi<|im_end|> [MASK]",
]


def ggml(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}


def original(repository):
    text = Path(hf_hub_download(repository, "tokenizer.json")).read_text(encoding="utf-8")
    tokenizer = Tokenizer.from_str(text)
    tokenizer.no_padding()
    tokens = [tokenizer.id_to_token(token) for token in range(tokenizer.get_vocab_size())]
    added = tokenizer.get_added_tokens_decoder()
    types = [CONTROL if token in added else NORMAL for token in range(len(tokens))]
    return tokenizer, tokens, types, json.loads(text)["model"]


def sentence_piece(**changes):
    pieces = [
        ("<unk>", UNKNOWN, 0),
        ("<s>", CONTROL, 0),
        ("</s>", CONTROL, 0),
        ("<think>", USER_DEFINED, 0),
        ("<0xC3>", BYTE, 0),
        ("<0xA9>", BYTE, 0),
        ("ab", NORMAL, -2),
        ("bc", NORMAL, -1),
        ("▁a", NORMAL, -3),
        *((char, NORMAL, -9) for char in "▁abc"),
    ]
    tokens, types, scores = map(list, zip(*pieces, strict=True))
    return ggml(
        **{"model": "llama", "tokens": tokens, "token_type": types, "scores": scores} | changes
    )


def byte_level(**changes):
    tokens = ["<s>", "a", "b", "c", "ab", "abc"]
    return ggml(
        **{"model": "gpt2", "tokens": tokens, "merges": ["a b"], "bos_token_id": 0} | changes
    )


@pytest.mark.real_model
def test_byte_level_gives_the_original_ids():
    expected, tokens, types, model = original("HuggingFaceTB/SmolLM2-135M-Instruct")
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    tokenizer = build_tokenizer(
        ggml(model="gpt2", pre="smollm", tokens=tokens, token_type=types, merges=merges)
        | ggml(bos_token_id=1, eos_token_id=2, padding_token_id=2)
    )
    vocabulary = Vocabulary(tokenizer.backend_tokenizer)
    assert (tokenizer.eos_token, tokenizer.pad_token_id) == ("<|im_end|>", 2)
    assert len(tokenizer) == len(tokens)
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert ids == expected.encode(text).ids
        assert b"".join(map(vocabulary.piece, ids)).decode() == text


@pytest.mark.real_model
def test_word_piece_gives_the_original_ids():
    expected, tokens, types, _ = original("sentence-transformers/all-MiniLM-L6-v2")
    tokens = [
        text if kind == CONTROL else text[2:] if text.startswith("##") else f"▁{text}"
        for text, kind in zip(tokens, types, strict=True)
    ]
    tokenizer = build_tokenizer(ggml(model="bert", tokens=tokens, token_type=types))
    assert tokenizer.get_vocab() == expected.get_vocab()
    for text in TEXTS:
        assert tokenizer.encode(text) == expected.encode(text).ids
    pair, expected_pair = tokenizer("one", "two"), expected.encode("one", "two")
    assert pair["input_ids"] == expected_pair.ids
    assert pair["token_type_ids"] == expected_pair.type_ids


@pytest.mark.parametrize(
    ("changes", "text", "pieces"),
    [
        ({}, "abc", "<s> ▁a bc"),
        ({}, "ab", "<s> ▁ ab"),
        ({}, "éz", "<s> ▁ <0xC3> <0xA9> <unk>"),
        ({}, "<think>a</s>", "<s> <think> ▁a </s>"),
        ({"add_space_prefix": False}, "a a", "<s> a ▁a"),
        ({"add_bos_token": False, "add_eos_token": True}, "a", "▁a </s>"),
        ({"model": "gemma4", "merges": ["a b", "b c"], "bos_token_id": 1}, "abc", "<s> ab c"),
    ],
)
def test_sentence_piece(changes, text, pieces):
    tokenizer = build_tokenizer(sentence_piece(**changes))
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) == pieces.split()


def test_unigram_takes_the_likeliest_pieces_and_frames_a_pair_as_roberta():
    metadata = sentence_piece(model="t5", add_space_prefix=True, remove_extra_whitespaces=True)
    metadata |= ggml(bos_token_id=1, eos_token_id=2) | {"general.architecture": "bert"}
    tokenizer = build_tokenizer(metadata)
    pieces = tokenizer.convert_ids_to_tokens(tokenizer.encode(" abc  a ", "z"))
    assert " ".join(pieces) == "<s> ▁a bc ▁a </s> </s> ▁ <unk> </s>"


def test_only_control_tokens_are_special():
    tokenizer = build_tokenizer(sentence_piece())
    ids = tokenizer.encode("aé<think></s>")
    vocabulary = Vocabulary(tokenizer.backend_tokenizer)
    assert vocabulary.special == {0, 1, 2}
    assert b"".join(map(vocabulary.piece, ids)).decode() == "<s> aé<think></s>"
    assert tokenizer.decode(ids, skip_special_tokens=True) == "aé<think>"


@pytest.mark.parametrize(
    ("changes", "ids"),
    [
        ({"pre": "qwen2"}, [4, 3]),
        ({"pre": "qwen2", "merges": ["a b", "c c"]}, [4, 3]),
        ({"pre": "llama-bpe"}, [0, 5]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [5]),
        ({"pre": "kimi-k2", "merges": None}, [5]),
    ],
)
def test_the_named_rule_sets_defaults(changes, ids):
    assert build_tokenizer(byte_level(**changes)).encode("abc") == ids


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("default", "getId|'|s| |123|4| a中"),
        ("dbrx", "getId|'s| |123|4| a中"),
        ("qwen2", "getId|'s| |1|2|3|4| a中"),
        ("tekken", "get|Id|'s| |1|2|3|4| a中"),
        ("gpt-4o", "get|Id's| |123|4| a中"),
        ("kimi-k2", "get|Id's| |123|4| a|中"),
        ("deepseek-v3", "getId|'s| |123|4| a|中"),
    ],
)
def test_words(name, words):
    text = words.replace("|", "")
    cut = WORD_RULES[name].pre_tokenizer().pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cut] == words.split("|")


def test_every_rule_compiles():
    for rule in set(WORD_RULES.values()):
        assert rule.pre_tokenizer().pre_tokenize_str("a")


def test_chat_templates():
    metadata = sentence_piece() | {"tokenizer.chat_template": "{{ bos_token }}plain"}
    chat = [{"role": "user", "content": "a"}]
    assert build_tokenizer(metadata).apply_chat_template(chat, tokenize=False) == "<s>plain"
    named = {"tokenizer.chat_template.tool_use": "tools", "tokenizer.chat_templates": ["tool_use"]}
    templates = build_tokenizer(metadata | named).chat_template
    assert templates == {"default": "{{ bos_token }}plain", "tool_use": "tools"}


@pytest.mark.parametrize(
    ("tokens", "changes", "ends"),
    [
        ("a b c d", {"eos_token_id": 1, "eot_token_id": 2, "eom_token_id": 3}, {1, 2, 3}),
        ("a <|end|> <|im_end|>", {}, {1, 2}),
        ("a <|end|> <|return|> <|call|>", {"eot_token_id": 1}, {2, 3}),
        ("a </s>", {}, set()),
        ("a </s>", {"token_type": [NORMAL, CONTROL]}, {1}),
    ],
)
def test_end_tokens(tokens, changes, ends):
    assert end_tokens(byte_level(tokens=tokens.split(), **changes)) == ends


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({}, "lacks tokenizer.ggml.model"),
        (byte_level(model="rwkv"), "'rwkv' is not supported"),
        (byte_level(pre="other"), "'other' is not supported"),
        (byte_level(pre=["qwen2"]), "pre must be of type str"),
        (byte_level(tokens=[]), "tokens is empty"),
        (byte_level(tokens=[1]), "tokens must hold items of type str"),
        (byte_level(tokens=["a", "a"]), "'a' more than once"),
        (byte_level(merges=None), "lacks tokenizer.ggml.merges"),
        (byte_level(merges=["a\nb"]), "not a pair"),
        (byte_level(token_type=[1]), "1 items for 6 tokens"),
        (byte_level(eos_token_id=6), "eos_token_id is 6"),
        (byte_level(eos_token_id=-1), "eos_token_id is -1"),
        (byte_level(eos_token_id=True), "must be of type int"),
        (byte_level(add_eos_token=True), "no such token"),
        (byte_level(model="bert"), "lacks tokenizer.ggml.unknown_token_id"),
        (byte_level() | {"tokenizer.chat_template": 1}, "must be of type str"),
        (sentence_piece(model="t5", precompiled_charsmap=[255] * 8), "charsmap is damaged"),
        (sentence_piece(scores=["high"]), "scores must hold"),
    ],
)
def test_refusals(metadata, cause):
    with pytest.raises(LoadError, match=cause) as raised:
        build_tokenizer(metadata)
    assert "\n" not in str(raised.value)
