"""What each real template writes is read back, and is allowed by the grammar."""

import os

import pytest

from tests.support.real_templates import real_templates, tokenizer_for
from tests.support.replies import QUESTION, Model
from triolet.server.text.fitting.fitter import Fitter

PROPERTIES = {
    "all": {"type": "boolean"},
    "code": {"type": "string"},
    "count": {"type": "integer"},
    "digits": {"type": "string"},
    "left_out": {"type": "string"},
    "place": {"$ref": "#/$defs/place"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "unit": {"type": "string", "enum": ["km", "mile"]},
}
PLACE = {"type": "object", "properties": {"lat": {"type": "number"}, "name": {"type": "string"}}}
PARAMETERS = {
    "type": "object",
    "properties": {key: each | {"description": "Any"} for key, each in PROPERTIES.items()},
    "required": ["code", "count"],
    "$defs": {"place": PLACE},
}
FUNCTIONS = [
    {"name": "find_it", "description": "Finds.", "parameters": PARAMETERS},
    {"name": "clock", "description": "Tells the time."},
]
TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
ARGUMENTS = {
    "all": True,
    "code": "if a < b: print({1}, [2]) # é🙂",
    "count": -3,
    "digits": "12",
    "place": {"lat": 59.5, "name": "Oslo"},
    "tags": ["a", "b c"],
    "unit": "km",
}
CALLS = [("find_it", ARGUMENTS), ("clock", {})]

# Their calls begin with the end of a turn, or nest tags without limit.
UNKNOWN = {"GigaChat3-10B-A1.8B", "MiniMax-M3"}
# All of them take a minute, so by default there is one for each kind of format.
KINDS = {"deepseekv3", "gemma4", "glm4moe", "gptoss", "inkling", "lfm2_2_5", "llama3_1"}
KINDS |= {"mistral_large_4", "qwen3", "qwen3_5_think"}
NAMES = [name for name in real_templates() if name in KINDS or "TRIOLET_TEMPLATES" in os.environ]


def turn(calls):
    made = [
        {"id": f"number00{at}", "type": "function", "function": {"name": name, "arguments": given}}
        for at, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


@pytest.mark.parametrize("single_tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("name", NAMES)
def test_a_call_that_the_template_writes_is_read_back_and_allowed(name, single_tokens):
    if "tool_calls" not in (source := real_templates()[name]):
        pytest.skip("it writes no calls")
    tokenizer = tokenizer_for(source, single_tokens=single_tokens)
    model = Model(tokenizer)
    format = model.template.format
    if not format.probes.writes_calls:
        pytest.skip("it writes no calls")
    assert format.falls_back == (name in UNKNOWN)
    if format.falls_back:
        return
    fitter = Fitter(tokenizer.apply_chat_template)
    _, auto = model.ask(tools=TOOLS, parallel_tool_calls=False)
    _, required = model.ask(tools=TOOLS, tool_choice="required")
    thinking = required.thinking
    assert thinking or not format.probes.reasons_after
    thought = f"{'' if thinking.begun else thinking.opener}Hm.{thinking.closer}" if thinking else ""
    for calls in (CALLS, CALLS[:1], CALLS[1:]):
        whole = fitter.render([QUESTION, turn(calls)], TOOLS).rpartition(QUESTION["content"])[2]
        written = format.probes.calls_in(whole, calls[0][0])
        reply = thought + (written.lstrip("\n") if thought else written)
        if len(calls) > 1 and "clock" not in written:
            continue  # each call has a turn of its own
        assert model.read(required, reply) == ("Hm." if thinking else "", "", calls)
        # Reka's template escapes these, and llguidance's JSON takes them only as they are.
        reply = reply.replace(r"\u00e9\ud83d\ude42", "é🙂")
        assert model.allows(required, reply), reply
        assert model.allows(auto, reply) == (len(calls) == 1), reply
        if "-3" in reply:
            assert not model.allows(required, reply.replace("-3", "x"))
            assert not model.allows(required, reply.replace("km", "yard"))
    opener, closer = (auto.wrapping.openers[0], auto.wrapping.closer) if auto.wrapping else ("", "")
    reply = f"{thought}{opener.lstrip()}No need.{closer}"
    assert model.read(auto, reply)[1:] == ("No need.", [])
    assert model.allows(auto, reply)
    assert not model.allows(required, reply)
