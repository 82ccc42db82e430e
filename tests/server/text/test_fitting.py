"""Real templates, on conversations as agents send them."""

from contextlib import suppress
from functools import partial
from itertools import product

import pytest

import triolet
from tests.support.histories import HISTORIES, TOOLS, history
from tests.support.real_templates import real_templates, tokenizer_for
from triolet.server.text.chat import normalise
from triolet.server.text.fitting.fitter import Fitter
from triolet.server.text.template import ChatTemplate

# They need variables that only their own programs set, or are not for chat.
UNUSABLE = ("-tts", "firefunction", "translategemma")
NAMES = [name for name in real_templates() if not any(word in name for word in UNUSABLE)]

HARD_PARAMETERS = {
    "anything": True,
    "optional": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["integer", "null"], "enum": [1, None]},
    "list": {"type": "array"},
    "nested": {"$ref": "#/$defs/node"},
}
HARD_TOOLS = [
    {"type": "function", "function": {"name": "bare_tool"}},
    {
        "type": "function",
        "function": {"name": "hard_tool", "parameters": {"properties": HARD_PARAMETERS}},
    },
]


def prompt_of(template, messages, tools):
    return template.render(triolet.Chat(messages, tools=tools), 2**19, lambda _: None)[0]


@pytest.mark.parametrize("name", NAMES)
def test_nothing_is_lost_and_what_a_template_takes_whole_is_unchanged(name):
    tokenizer = tokenizer_for(real_templates()[name], single_tokens=False)
    template, fitter = ChatTemplate(tokenizer), Fitter(tokenizer.apply_chat_template)
    for words, tools in product(HISTORIES.values(), (TOOLS, [])):
        messages, pieces = history(words)
        prompt = prompt_of(template, messages, tools)
        assert [piece for piece in pieces if piece not in prompt] == [], words
        assert not tools or "Tells the weather." in prompt, words

        turns, theirs = normalise(messages), ""
        with suppress(Exception):
            theirs = tokenizer.apply_chat_template(turns, tools or None, tokenize=False)
        if all(piece in theirs for piece in [*pieces, *["Tells the weather."] * len(tools)]):
            assert fitter.render(turns, tools) == theirs, words
    prompt = prompt_of(template, history("user")[0], HARD_TOOLS)
    assert all(word in prompt for word in ("bare_tool", "hard_tool", *HARD_PARAMETERS))


@pytest.mark.skipif(not NAMES, reason="`make install` fetches the templates")
@pytest.mark.parametrize("name", ["gemma", "gemma3", "llama3_1", "qwen2_5", "smollm2", "phi4"])
@pytest.mark.parametrize("words", [HISTORIES["Codex"], HISTORIES["Claude Code"]])
def test_a_conversation_that_grows_keeps_its_beginning(name, words):
    template = ChatTemplate(tokenizer_for(real_templates()[name], single_tokens=False))
    messages, _ = history(f"{words} assistant user")
    render = partial(prompt_of, template, tools=TOOLS)
    whole = render(messages)
    for end in [at for at, message in enumerate(messages) if message["role"] == "assistant"]:
        earlier = render(messages[:end])
        assert whole.startswith(earlier[: earlier.rindex("Word") + 6])


def test_media_is_a_placeholder_except_in_the_users_latest_message():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    asks, result = ({"role": role, "content": ["See:", image]} for role in ("user", "tool"))
    turns = normalise([asks, {"role": "user", "content": "And?"}, result])
    assert turns[0]["content"] == "See:\n[image_url omitted: this model reads only text]"
    assert turns[2]["content"] == turns[0]["content"]
    with pytest.raises(triolet.RequestError, match=r"messages\[1\].content may hold only text"):
        normalise([result, asks, {"role": "system", "content": "Be brief."}])
