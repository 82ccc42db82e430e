"""How each family of models writes a tool call."""

import attrs


@attrs.frozen(kw_only=True)
class CallFormat:
    """How a family of models writes calls: `sample` is what its template makes of a probe."""

    sample: str
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # the opener is optional, so a call can only be the whole reply
    listed: bool = False  # one opener, and then a JSON array of calls
    after_name: tuple[str, str] | None = None  # no object: the name, then an id and the arguments

    @property
    def markers(self) -> tuple[str, ...]:
        """Those that the parser must see, even if they are special tokens."""
        return () if self.bare else (self.opener, self.closer, *(self.after_name or ()))


HERMES = CallFormat(
    sample=r'<tool_call>\s*\{"name": ?"probe", ?"arguments"',
    opener="<tool_call>",
    closer="</tool_call>",
)
MISTRAL_LIST = CallFormat(
    sample=r'\[TOOL_CALLS\]\s*\[\{"name": ?"probe"',
    opener="[TOOL_CALLS]",
    listed=True,
)
MISTRAL_NAMED = CallFormat(
    sample=r"\[TOOL_CALLS\]probe(\[CALL_ID\]\w+)?\[ARGS\]",
    opener="[TOOL_CALLS]",
    after_name=("[CALL_ID]", "[ARGS]"),
)
LLAMA = CallFormat(
    sample=r'\{"name": ?"probe", ?"parameters": ?\{"key": ?"value"',
    opener="<|python_tag|>",
    arguments_key="parameters",
    bare=True,
)
FORMATS = (HERMES, MISTRAL_LIST, MISTRAL_NAMED, LLAMA)
