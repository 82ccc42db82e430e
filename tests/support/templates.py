"""Small chat templates that write calls and thoughts as each family of models does."""


def _template(call, *, around=("", ""), between="", opening=""):
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>"
        "{% endif %}{{ message.content }}{% if message.tool_calls %}"
        + around[0]
        + "{% for each in message.tool_calls %}{% set f = each.function %}"
        + call
        + "{% if not loop.last %}"
        + between
        + "{% endif %}{% endfor %}"
        + around[1]
        + "{% endif %}<|im_end|>\n{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant\n"
        + opening
        + "{% endif %}"
    )


_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }} }'
HERMES = _template(f"<tool_call>\n{_OBJECT}\n</tool_call>")
OPENS_THINKING = _template(f"<tool_call>\n{_OBJECT}\n</tool_call>", opening="<think>\n")
LLAMA = _template(_OBJECT.replace('"arguments"', '"parameters"'), between="; ")
MISTRAL_LIST = _template(_OBJECT, around=("[TOOL_CALLS][", "]"), between=", ")
MISTRAL_NAMED = _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")

_OSLO, _LIMA = '{"city": "Oslo"}', '{"city": "Lima"}'
TWO_CALLS = {
    HERMES: "\n".join(
        f'<tool_call>\n{{"name": "weather", "arguments": {city}}}\n</tool_call>'
        for city in (_OSLO, _LIMA)
    ),
    LLAMA: "; ".join(f'{{"name": "weather", "parameters": {city}}}' for city in (_OSLO, _LIMA)),
    MISTRAL_LIST: "[TOOL_CALLS][{}]".format(
        ", ".join(f'{{"name": "weather", "arguments": {city}}}' for city in (_OSLO, _LIMA))
    ),
    MISTRAL_NAMED: "".join(f"[TOOL_CALLS]weather[ARGS]{city}" for city in (_OSLO, _LIMA)),
}
NAMES = {
    HERMES: "hermes",
    LLAMA: "llama",
    MISTRAL_LIST: "mistral-list",
    MISTRAL_NAMED: "mistral-named",
}
