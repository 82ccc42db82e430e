"""How byte-level BPE cuts text into words. A GGUF file holds only the name of its rule."""

import attrs
from tokenizers import Regex, pre_tokenizers

from triolet.model.errors import LoadError


@attrs.frozen
class WordRule:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    add_bos: bool = False  # where the file does not say

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, spell])


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _cased_words(suffix: str = "", without: str = "") -> str:
    """Words that end where a capital follows a small letter."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = (
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_SEED = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SIGNS}|{_SPACES}"
_BAILING = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SIGNS}[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
_TEKKEN = rf"{_cased_words()}|{_DIGIT}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_cased_words(f'{_SUFFIX}?')}|{_DIGITS}|{_SIGNS}[\r\n/]*|{_SPACES}"
_KIMI_WORDS = _cased_words(f"{_SUFFIX}?", without=r"&&[^\p{Han}]")
_KIMI = rf"\p{{Han}}+|{_KIMI_WORDS}|{_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"
_DEEPSEEK3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LETTERS = (  # most cased letters, but not all that \p{LC} has
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    r"\p{N}+",
)

_FAMILIES = {
    "default": WordRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": WordRule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum "
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de "
    "jina-v2-code": WordRule((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": WordRule(
        (_DIGIT, _GPT2)
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": WordRule(
        (_LLAMA3,), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": WordRule((_LLAMA3,)),
    "glm4 glm5": WordRule((_LLAMA3,), ignore_merges=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 "
    "domyn-edge": WordRule((_QWEN2,)),
    "qwen35": WordRule((_QWEN35,)),
    "seed-coder": WordRule((_SEED,)),
    "bailingmoe bailingmoe2 llada-moe": WordRule((_BAILING,)),
    "tekken pixtral": WordRule((_TEKKEN,), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": WordRule((_GPT4O,)),
    "granite-embed-multi-97m": WordRule((_GPT4O,), ignore_merges=True),
    "kimi-k2": WordRule((_KIMI,)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": WordRule(_DEEPSEEK3),
    "deepseek-llm": WordRule(_DEEPSEEK_LLM),
    "deepseek-coder": WordRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
}
WORD_RULES = {name: rule for names, rule in _FAMILIES.items() for name in names.split()}


def word_rule(name: str) -> WordRule:
    # A guess would give text that looks right and ids that the model never saw.
    if name not in WORD_RULES:
        raise LoadError(f"the GGUF pre-tokenizer {name!r} is not supported")
    return WORD_RULES[name]
