"""The formats that `--tool-call-parser` and `--reasoning-parser` name, under vLLM's names."""

import attrs

from triolet.server.text.call_formats import HERMES, CallFormat, Thinking, Wrapping, object_format
from triolet.server.text.formats.arguments import LiteralArguments, TaggedArguments
from triolet.server.text.formats.patterns import ANY, KEY, NAME


def _each_in(opener: str, closer: str, format: CallFormat, gap: str = "") -> CallFormat:
    return attrs.evolve(format, before=opener, between=closer + gap + opener, after=closer)


def _all_in(opener: str, closer: str, format: CallFormat) -> CallFormat:
    return attrs.evolve(format, before=opener + format.before, after=format.after + closer)


def _deepseek(head: str, tail: str, gap: str) -> CallFormat:
    def token(words: str) -> str:
        return f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")

    call = CallFormat(head=head.format(token("sep")), tail=tail)
    each = _each_in(token("call begin"), token("call end"), call, gap)
    return _all_in(token("calls begin"), token("calls end"), each)


def _functions(tag: str, pad: str) -> CallFormat:
    arguments = TaggedArguments(f"\n<parameter={KEY}>{pad}", f"{pad}</parameter>")
    call = CallFormat(head=f"<function={NAME}>", arguments=arguments, tail="\n</function>")
    return _each_in(f"<{tag}>\n", f"\n</{tag}>", call, "\n")


def _glm(gap: str) -> CallFormat:
    arguments = TaggedArguments(f"{gap}<arg_key>{KEY}</arg_key>{gap}<arg_value>", "</arg_value>")
    return _each_in("<tool_call>", f"{gap}</tool_call>", CallFormat(arguments=arguments), gap)


_RESUME = "<|start|>assistant"
# The template puts the recipient before the channel, and the model mostly puts it after.
_HEADS = [
    f"{address}{kind}<|message|>"
    for channel in ("<|channel|>commentary", "<|channel|>analysis")
    for address in (f" to=functions.{NAME}{channel}", f"{channel} to=functions.{NAME}")
    for kind in (" json", " <|constrain|>json", " <|constrain|> json", "<|constrain|>json", "")
]
HARMONY = CallFormat(
    head=_HEADS[0],
    other_heads=tuple(_HEADS[1:]),
    between=f"<|end|>{_RESUME}",
    end_token="<|call|>",
)
HARMONY_THINKING = Thinking("<|channel|>analysis<|message|>", f"<|end|>{_RESUME}")
HARMONY_TEXT = Wrapping(
    (
        "<|channel|>final<|message|>",
        "<|channel|>commentary<|message|>",
        f"<|channel|>final <|constrain|>{ANY}<|message|>",
    ),
    "<|end|>",
    _RESUME,
)

_LLAMA = object_format("", "; ", "", "parameters")
_PYTHONIC = CallFormat(before="[", arguments=LiteralArguments(), between=", ", after="]")
_GEMMA = CallFormat(head=f"call:{NAME}", arguments=LiteralArguments("{}", ":", ",", '<|"|>', True))
_KIMI = CallFormat(head=f"functions.{NAME}:{ANY}<|tool_call_argument_begin|>")
_MINIMAX = CallFormat(
    head=f'<invoke name="{NAME}">',
    arguments=TaggedArguments(f'\n<parameter name="{KEY}">', "</parameter>"),
    tail="\n</invoke>",
    between="\n",
)
CALL_FORMATS = {
    "deepseek_v3": _deepseek(f"function{{}}{NAME}\n```json\n", "\n```", "\n"),
    "deepseek_v31": _deepseek(f"{NAME}{{}}", "", ""),
    "gemma4": _each_in("<|tool_call>", "<tool_call|>", _GEMMA),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "granite": object_format("<|tool_call|>[", ", ", "]"),
    "hermes": HERMES,
    "kimi_k2": _all_in(
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        _each_in("<|tool_call_begin|>", "<|tool_call_end|>", _KIMI),
    ),
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "minimax_m2": _all_in("<minimax:tool_call>\n", "\n</minimax:tool_call>", _MINIMAX),
    "mistral": object_format("[TOOL_CALLS][", ", ", "]"),
    "olmo3": attrs.evolve(
        _PYTHONIC, before="<function_calls>", between="\n", after="</function_calls>"
    ),
    "openai": HARMONY,
    "pythonic": _PYTHONIC,
    "qwen3_coder": _functions("tool_call", "\n"),
    "qwen3_xml": _functions("tool_call", "\n"),
    "seed_oss": _functions("seed:tool_call", ""),
}
MISTRAL_NAMED = _each_in(
    "[TOOL_CALLS]",
    "",
    CallFormat(head=f"{NAME}[ARGS]", other_heads=(f"{NAME}[CALL_ID]{ANY}[ARGS]",)),
)

_THINK = "deepseek_r1", "deepseek_v3", "glm45", "kimi_k2", "minimax_m2", "olmo3", "qwen3"
REASONING_FORMATS = {
    **dict.fromkeys(_THINK, Thinking("<think>", "</think>")),
    "gemma4": Thinking("<|channel>thought", "<channel|>"),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "openai_gptoss": HARMONY_THINKING,
    "seed_oss": Thinking("<seed:think>", "</seed:think>"),
}
COHERE_THINKING = Thinking("<|START_THINKING|>", "<|END_THINKING|>")

CALL_PARSERS = ("auto", *CALL_FORMATS)
REASONING_PARSERS = ("auto", "none", *sorted(REASONING_FORMATS))
