"""Rebuilds a tokenizer from a GGUF file's metadata, to give the ids that llama.cpp gives."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs
from gguf import PoolingType, TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from triolet.model.checkpoint.gguf.pre_tokenizers import word_rule
from triolet.model.errors import LoadError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_SPACE = "\u2581"
_TEMPLATE = "tokenizer.chat_template"
_ENCODERS = ("bert", "modern-bert")
_LONGEST_MERGED = 256  # characters; finding a token's halves takes the square of its length

# The keys that may hold each role's id, by priority. The format misspells "separator".
_ROLE_KEYS = {
    "bos": ("bos", "cls"),
    "eos": ("eos",),
    "eot": ("eot",),
    "eom": ("eom",),
    "unk": ("unknown",),
    "pad": ("padding",),
    "sep": ("seperator",),
    "mask": ("mask",),
}
_DEFAULT_ROLES = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
}
# A file names one eos token, and many models end a turn with another.
_END_TEXTS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)


def build_tokenizer(metadata: Mapping[str, Any]) -> "PreTrainedTokenizerFast":
    from transformers import PreTrainedTokenizerFast

    kind = _value(metadata, "model", str)
    if kind not in _BUILDERS:
        raise LoadError(f"the GGUF tokenizer {kind!r} is not supported")
    vocabulary = _read_vocabulary(metadata)
    # transformers copies the backend that it is given through JSON, which takes longer than
    # building it. So it gets an empty one, which is filled afterwards.
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()),
        chat_template=_rerank_template(metadata) or _chat_templates(metadata),
        clean_up_tokenization_spaces=False,
    )
    backend = tokenizer.backend_tokenizer
    _BUILDERS[kind](backend, vocabulary, metadata)
    if kind != "bert" and metadata.get("general.architecture") in _ENCODERS:
        backend.post_processor = _encoder_framing(vocabulary, metadata)
    backend.add_tokens(_added_tokens(vocabulary, metadata))
    for role, token in vocabulary.roles.items():
        if role not in ("eot", "eom"):
            setattr(tokenizer, f"{role}_token", vocabulary.tokens[token])
    if kind == "bert":
        tokenizer.cls_token = tokenizer.bos_token
        tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    return tokenizer


def end_tokens(metadata: Mapping[str, Any]) -> frozenset[int]:
    """The tokens that end a generation."""
    return _end_tokens(_read_vocabulary(metadata))


@attrs.frozen
class _Vocabulary:
    tokens: list[str]
    types: list[int]
    ids: dict[str, int]
    roles: dict[str, int]


def _value(metadata: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    """Required, unless it has a default."""
    if (value := metadata.get(f"tokenizer.ggml.{key}", default)) is None:
        raise LoadError(f"the GGUF file lacks tokenizer.ggml.{key}")
    if type(value) is not kind:
        found = type(value).__name__
        raise LoadError(f"tokenizer.ggml.{key} must be of type {kind.__name__}, not {found}")
    return value


def _array(
    metadata: Mapping[str, Any], key: str, *kinds: type, default: list[Any] | None = None
) -> list[Any]:
    """An array with a default has an item for each token, as its default does."""
    values: list[Any] = _value(metadata, key, list, default)
    if not set(map(type, values)).issubset(kinds):
        raise LoadError(f"tokenizer.ggml.{key} must hold items of type {kinds[0].__name__}")
    if default is None:
        return values
    if len(values) < len(default):
        raise LoadError(f"tokenizer.ggml.{key} has {len(values)} items for {len(default)} tokens")
    return values[: len(default)]


def _read_vocabulary(metadata: Mapping[str, Any]) -> _Vocabulary:
    kind = _value(metadata, "model", str)
    if not (tokens := _array(metadata, "tokens", str)):
        raise LoadError("tokenizer.ggml.tokens is empty")
    types = _array(metadata, "token_type", int, default=[TokenType.NORMAL.value] * len(tokens))
    if kind == "bert":
        tokens = list(map(_word_piece_spelling, tokens, types))
    tokens = [text or f"[EMPTY_{token}]" for token, text in enumerate(tokens)]
    ids = {text: token for token, text in enumerate(tokens)}
    if len(ids) < len(tokens):
        twice = next(text for token, text in enumerate(tokens) if ids[text] != token)
        raise LoadError(f"tokenizer.ggml.tokens holds {twice[:80]!r} more than once")
    defaults = _DEFAULT_ROLES.get(kind, {})
    roles = {role: token for role, token in defaults.items() if token < len(tokens)}
    for role, names in _ROLE_KEYS.items():
        for key in (f"{name}_token_id" for name in names):
            if f"tokenizer.ggml.{key}" in metadata:
                if 0 <= (token := _value(metadata, key, int)) < len(tokens):
                    roles[role] = token
                elif role == "eos":  # of the others, some writers say "none" with -1
                    raise LoadError(f"tokenizer.ggml.{key} is {token}, of {len(tokens)} tokens")
                break
    return _Vocabulary(tokens, types, ids, roles)


def _word_piece_spelling(text: str, kind: int) -> str:
    """GGUF marks the pieces that begin a word, and WordPiece marks the others."""
    if kind == TokenType.CONTROL or (text.startswith("[") and text.endswith("]")):
        return text
    return text[1:] if text.startswith(_SPACE) and text != _SPACE else f"##{text}"


def _end_tokens(vocabulary: _Vocabulary) -> frozenset[int]:
    ids, roles = vocabulary.ids, vocabulary.roles
    ends = {roles[role] for role in ("eos", "eot", "eom") if role in roles}
    ends |= {ids[text] for text in _END_TEXTS if text in ids}
    # For Qwen and Gemma this one is an HTML tag.
    if "</s>" in ids and vocabulary.types[ids["</s>"]] == TokenType.CONTROL:
        ends.add(ids["</s>"])
    # For gpt-oss and Solar Open, <|end|> closes one of the several messages of a turn.
    calls = "<|call|>" in ids or "<|calls|>" in ids
    if calls and ("<|return|>" in ids or "<|flush|>" in ids) and "<|end|>" in ids:
        ends.discard(ids["<|end|>"])
    return frozenset(ends)


def _added_tokens(vocabulary: _Vocabulary, metadata: Mapping[str, Any]) -> list[AddedToken]:
    special_of: dict[int, bool] = {
        TokenType.CONTROL: True,
        TokenType.UNKNOWN: True,
        TokenType.USER_DEFINED: False,
    }
    added = {t: special_of[kind] for t, kind in enumerate(vocabulary.types) if kind in special_of}
    # Templates write these, and older converters typed some of them as normal tokens.
    begin = [vocabulary.roles["bos"]] if "bos" in vocabulary.roles else []
    for token in (*begin, *_end_tokens(vocabulary)):
        added.setdefault(token, True)
    # Phi-3's markers swallow the whitespace after them, which the format has no field for.
    name = str(metadata.get("general.name", "")).lower()
    strips = "phi-3" in name or "phi3" in name
    return [
        AddedToken(
            text := vocabulary.tokens[token],
            special=special,
            normalized=False,
            rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, special in added.items()
    ]


def _chat_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    templates = {}
    for key, template in metadata.items():
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            if not isinstance(template, str):
                raise LoadError(f"{key!r} must be of type str, not {type(template).__name__}")
            templates[key[len(_TEMPLATE) + 1 :] or "default"] = template
    return templates if templates.keys() - {"default"} else templates.get("default")


def _rerank_template(metadata: Mapping[str, Any]) -> str | None:
    """A decoder that ranks has a text with two gaps. This fills them from two messages."""
    architecture = metadata.get("general.architecture")
    if (
        architecture in _ENCODERS
        or metadata.get(f"{architecture}.pooling_type") != PoolingType.RANK
    ):
        return None
    text = metadata.get(key := f"{_TEMPLATE}.rerank")
    gaps = {"{query}": "messages[-2].content", "{document}": "messages[-1].content"}
    if not isinstance(text, str) or not all(gap in text for gap in gaps):
        raise LoadError(f"the GGUF file ranks, but lacks a {key} with {{query}} and {{document}}")
    pieces = re.split(r"(\{query\}|\{document\})", text)
    values = (gaps.get(piece) or json.dumps(piece, ensure_ascii=False) for piece in pieces)
    return "".join(f"{{{{ {value} }}}}" for value in values)


def _listed_merges(vocabulary: _Vocabulary, metadata: Mapping[str, Any]) -> list[tuple[str, str]]:
    ids, merges = vocabulary.ids, []
    for merge in _array(metadata, "merges", str):
        if (cut := merge.find(" ", 1)) < 0:
            raise LoadError(f"tokenizer.ggml.merges holds {merge[:80]!r}, which is not a pair")
        left, right = merge[:cut], merge[cut + 1 :]
        # Converters respell added tokens and leave their merges, which tokenizers would refuse.
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


def _implied_merges(vocabulary: _Vocabulary, ranked: Iterable[int]) -> list[tuple[str, str]]:
    """For vocabularies that join any two neighbours which spell a token, best token first."""
    ids, plain = vocabulary.ids, (TokenType.NORMAL, TokenType.USER_DEFINED)
    texts = (vocabulary.tokens[token] for token in ranked if vocabulary.types[token] in plain)
    return [
        (left, right)
        for text in texts
        if len(text) <= _LONGEST_MERGED
        for cut in range(len(text) - 1, 0, -1)
        if (left := text[:cut]) in ids and (right := text[cut:]) in ids
    ]


def _marker(
    vocabulary: _Vocabulary, metadata: Mapping[str, Any], role: str, default: bool
) -> int | None:
    """The token to put around every text in this role, if any."""
    token = vocabulary.roles.get(role)
    if not _value(metadata, f"add_{role}_token", bool, default and token is not None):
        return None
    if token is None:
        raise LoadError(f"tokenizer.ggml.add_{role}_token is set, but no such token is named")
    return token


def _framing(
    vocabulary: _Vocabulary, first: int | None, last: int | None, repeat_first: bool = True
) -> processors.PostProcessor:
    # Under aliases, since the template's syntax cannot quote a token's own text.
    markers = [
        {"id": alias, "ids": [token], "tokens": [vocabulary.tokens[token]]}
        for alias, token in (("first", first), ("last", last))
        if token is not None
    ]
    before, after = ["first"] * (first is not None), ["last"] * (last is not None)
    single = [*before, "$A", *after]
    second = [f"{piece}:1" for piece in (*before * repeat_first, "$B", *after)]
    return processors.TemplateProcessing(single, single + second, special_tokens=markers)


def _encoder_framing(
    vocabulary: _Vocabulary, metadata: Mapping[str, Any]
) -> processors.PostProcessor:
    """Whatever the add_*_token flags say: an encoder is trained with both."""
    roles = vocabulary.roles
    if "bos" not in roles or (last := roles.get("sep", roles.get("eos"))) is None:
        raise LoadError("the GGUF file lacks tokenizer.ggml.bos_token_id or eos_token_id")
    if metadata["general.architecture"] == "modern-bert":
        return _framing(vocabulary, roles["bos"], last, repeat_first=False)
    # Without WordPiece it is a RoBERTa, which has two separators between a pair's texts.
    sep, cls = ((vocabulary.tokens[token], token) for token in (last, roles["bos"]))
    return processors.RobertaProcessing(sep, cls, trim_offsets=False, add_prefix_space=False)


def _byte_level(backend: Tokenizer, vocabulary: _Vocabulary, metadata: Mapping[str, Any]) -> None:
    name = _value(metadata, "pre", str, "") or "default"
    rule = word_rule(name)
    if name == "kimi-k2" and not metadata.get("tokenizer.ggml.merges"):
        merges = _implied_merges(vocabulary, vocabulary.ids.values())  # tiktoken ranks by id
    else:
        merges = _listed_merges(vocabulary, metadata)
    backend.model = models.BPE(vocabulary.ids, merges, ignore_merges=rule.ignore_merges)
    if _value(metadata, "normalizer.nfc", bool, False):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = rule.pre_tokenizer()
    backend.decoder = decoders.ByteLevel()
    first = _marker(vocabulary, metadata, "bos", rule.add_bos)
    backend.post_processor = _framing(
        vocabulary, first, _marker(vocabulary, metadata, "eos", False)
    )


def _sentence_piece(
    backend: Tokenizer, vocabulary: _Vocabulary, metadata: Mapping[str, Any]
) -> None:
    tokens = vocabulary.tokens
    scores = _array(metadata, "scores", float, int, default=[0.0] * len(tokens))
    # Runs of spaces share one score, and SentencePiece then merges the leftmost pair. Preferring
    # the longer token does the same.
    ranked = sorted(range(len(tokens)), key=lambda token: (-scores[token], -len(tokens[token])))
    prefix = _value(metadata, "add_space_prefix", bool, True)
    _over_characters(backend, vocabulary, _implied_merges(vocabulary, ranked), prefix)
    first = _marker(vocabulary, metadata, "bos", True)
    backend.post_processor = _framing(
        vocabulary, first, _marker(vocabulary, metadata, "eos", False)
    )


def _gemma4(backend: Tokenizer, vocabulary: _Vocabulary, metadata: Mapping[str, Any]) -> None:
    _over_characters(backend, vocabulary, _listed_merges(vocabulary, metadata), prefix=False)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    # The model needs its bos token, though early files say not to add it.
    first = vocabulary.roles.get("bos")
    backend.post_processor = _framing(
        vocabulary, first, _marker(vocabulary, metadata, "eos", False)
    )


def _over_characters(
    backend: Tokenizer, vocabulary: _Vocabulary, merges: list[tuple[str, str]], prefix: bool
) -> None:
    """BPE that spells a space visibly, and an unknown character as its bytes."""
    roles = vocabulary.roles
    unknown = {"unk_token": vocabulary.tokens[roles["unk"]]} if "unk" in roles else {}
    backend.model = models.BPE(vocabulary.ids, merges, byte_fallback=True, fuse_unk=True, **unknown)
    encode: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decode = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix:
        encode.append(normalizers.Prepend(_SPACE))
        decode.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encode)
    backend.decoder = decoders.Sequence(decode)


def _word_piece(backend: Tokenizer, vocabulary: _Vocabulary, metadata: Mapping[str, Any]) -> None:
    if "unk" not in vocabulary.roles:
        raise LoadError("the GGUF file lacks tokenizer.ggml.unknown_token_id")
    unknown = vocabulary.tokens[vocabulary.roles["unk"]]
    backend.model = models.WordPiece(vocabulary.ids, unk_token=unknown)
    lowercase = _value(metadata, "normalizer.lowercase", bool, True)
    strip_accents = _value(metadata, "normalizer.strip_accents", bool, lowercase)
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    # Whatever the add_*_token flags say: an encoder is trained with both.
    first, last = vocabulary.roles.get("bos"), vocabulary.roles.get("sep")
    backend.post_processor = _framing(vocabulary, first, last, repeat_first=False)


def _unigram(backend: Tokenizer, vocabulary: _Vocabulary, metadata: Mapping[str, Any]) -> None:
    tokens = vocabulary.tokens
    scores = _array(metadata, "scores", float, int, default=[0.0] * len(tokens))
    typed = (token for token, kind in enumerate(vocabulary.types) if kind == TokenType.UNKNOWN)
    if (unknown := vocabulary.roles.get("unk", next(typed, None))) is None:
        raise LoadError("the GGUF file lacks tokenizer.ggml.unknown_token_id")
    backend.model = models.Unigram(list(zip(tokens, scores, strict=True)), unknown)
    steps: list[normalizers.Normalizer] = []
    if "tokenizer.ggml.precompiled_charsmap" in metadata:
        steps.append(_character_map(_array(metadata, "precompiled_charsmap", int)))
    if _value(metadata, "remove_extra_whitespaces", bool, False):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
    backend.normalizer = normalizers.Sequence(steps)
    scheme = "always" if _value(metadata, "add_space_prefix", bool, False) else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    first = _marker(vocabulary, metadata, "bos", False)
    backend.post_processor = _framing(vocabulary, first, _marker(vocabulary, metadata, "eos", True))


def _character_map(values: list[int]) -> normalizers.Normalizer:
    """SentencePiece's rules: the length of a trie, the trie, and the texts that it points at."""
    data = bytes(value & 255 for value in values)  # they may be signed
    damaged = LoadError("tokenizer.ggml.precompiled_charsmap is damaged")
    # tokenizers allocates that length unchecked, and looks any byte up in the first 256 nodes.
    if not 1024 <= int.from_bytes(data[:4], "little") <= len(data) - 4:
        raise damaged
    try:
        return normalizers.Precompiled(data)
    except Exception as error:
        raise damaged from error


_BUILDERS = {
    "gpt2": _byte_level,
    "llama": _sentence_piece,
    "gemma4": _gemma4,
    "bert": _word_piece,
    "t5": _unigram,
}
