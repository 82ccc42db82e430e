"""The parsers that are our own, each against a plain account of what it should give."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import triolet
from tests.support.tokenizer import byte_tokenizer
from triolet.server.api import encoding
from triolet.server.common import json_limits, json_slices, long_strings
from triolet.server.common.output import Chunk, Usage, join
from triolet.server.text import control_tokens
from triolet.server.text.call_formats import Thinking
from triolet.server.text.detokenizer import Detokenizer
from triolet.server.text.formats import named
from triolet.server.text.reply_parser import ReplyParser
from triolet.server.text.template import ReplyFormat
from triolet.server.text.tools import AllowedCalls, Tool
from triolet.server.text.vocabulary import Vocabulary

STRINGS = st.lists(st.sampled_from([*'a"\\\n[{,:é🙂', "\ud83d", "\ude42", "x" * 30])).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | STRINGS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(STRINGS, inner, max_size=4),
)
DAMAGE = st.lists(st.tuples(st.integers(0, 999), st.sampled_from(["", *'"\\,:]} \n'])), max_size=2)


def outcome(parse, text):
    try:
        return repr(parse(text))
    except ValueError:
        return "invalid"


def check_sliced_json(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_slices, "FIRST_WINDOW", 25)
        patch.setattr(json_slices, "LARGEST_WINDOW", 31)
        assert outcome(json_slices.parse_in_slices, text) == outcome(json.loads, text)


@settings(max_examples=400)
@given(VALUES, st.booleans(), st.sampled_from([None, 1]), DAMAGE)
def test_json_in_slices_is_json(value, ascii_only, indent, damage):
    text = json.dumps(value, ensure_ascii=ascii_only, indent=indent)
    for place, mark in damage:
        at = place % (len(text) + 1)
        text = text[:at] + mark + text[at + 1 :]
    check_sliced_json(text)


ITEMS = ["0", "-0", "-7", "01", "1.5", "9" * 30, '""', '"a,"', r'"\","', '"\t"', "[]", "", "]"]


@given(st.lists(st.sampled_from(ITEMS[:3] * 4 + ITEMS)), st.sampled_from([",", ", ", " ,\n"]))
def test_runs_of_ids_and_short_strings_are_json_too(items, comma):
    check_sliced_json(f"[{comma.join(items)}]")


@pytest.mark.parametrize("item", [12, "a"])
def test_ids_and_short_strings_are_read_many_at_a_time(item, monkeypatch):
    calls = []
    monkeypatch.setattr(json_slices, "check_cancelled", lambda: calls.append(None))
    assert json_slices.parse_in_slices(json.dumps([item] * 10_000)) == [item] * 10_000
    assert 5 < len(calls) < 50


@given(st.lists(st.text("aé中🙂"), min_size=1))
def test_a_string_built_in_slices_is_like_any_other(pieces):
    whole = "".join(pieces)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_strings, "LONG", 1)
        patch.setattr(long_strings, "_PIECE", 3)
        for built in (long_strings.join(pieces), long_strings.decode(whole.encode("utf-8-sig"))):
            assert (built, hash(built), built.isascii()) == (whole, hash(whole), whole.isascii())
        with pytest.raises(UnicodeDecodeError):
            long_strings.decode(whole.encode() + "é".encode()[:1])


def shape_of(value):
    """Commas, keys and containers."""
    if not isinstance(value, list | dict):
        return 0, 0, 0
    is_object = isinstance(value, dict)
    own = max(0, len(value) - 1), len(value) * is_object, 1
    parts = map(shape_of, value.values() if is_object else value)
    return tuple(map(sum, zip(own, *parts, strict=True)))


def check_measure(value, size):
    reader = json_limits.JsonReader()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SCAN_BYTES", size)
        reader._measure(json.dumps(value).encode())
    assert (reader._values, reader._keys, reader._containers) == shape_of(value)


@given(VALUES, st.integers(3, 40))
def test_a_body_is_measured_alike_wherever_it_is_cut(value, size):
    check_measure(value, size)


@given(VALUES)
def test_json_written_in_pieces_is_json(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "SLICE", 7)
        assert "".join(encoding.encode_once(value).slices) == encoding.to_json(value)


def check_stops(stops, text, included):
    sampling = triolet.Sampling(stop=stops, include_stop_str_in_output=included)
    detokenizer = Detokenizer(Vocabulary(byte_tokenizer().backend_tokenizer), sampling)
    said = ""
    for count, byte in enumerate(text.encode(), start=1):
        said += detokenizer.push(byte)
        if detokenizer.stop_found:
            break
        held = text[len(said) : count]  # no more than could still become a stop
        assert not held or any(stop.startswith(held) for stop in stops)
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    expected = text[: min(found)[0 if included else 1]] if found else text
    assert said + detokenizer.flush() == expected


@settings(max_examples=300)
@given(st.lists(st.text("ab", min_size=1, max_size=6), min_size=1), st.text("abc"), st.booleans())
def test_a_reply_ends_at_the_stop_that_ends_first(stops, text, included):
    check_stops(stops, text, included)


def check_spellings(words, text):
    plain = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    assert re.findall(control_tokens._any_of(words), text) == re.findall(plain, text)


@settings(max_examples=300)
@given(st.sets(st.text("<|a>", min_size=1, max_size=4), min_size=1), st.text("<|a>"))
def test_the_trie_of_control_tokens_finds_the_longest(words, text):
    check_spellings(words, text)


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "a"])), st.integers(1, 15))
def test_a_control_token_is_hidden_wherever_the_search_is_cut(parts, size):
    hider, text = (
        control_tokens.ControlTokens(byte_tokenizer().backend_tokenizer, ""),
        "".join(parts),
    )
    whole = hider.hide(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(control_tokens, "_SLICE", size)
        assert hider.hide(text) == whole
    assert "|>" not in whole
    assert hider.reveal(whole) == text


REPLY_PARTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *('{"name": "f", "arguments": ', '{"name": "f", "parameters": ', '{"a": 1}', "<|python_tag|>"),
    *("<tool_call>\n<function=f>", "\n<parameter=a>\n", "\n</parameter>", "</function>"),
    *("<arg_key>a</arg_key><arg_value>", "</arg_value>", "[f(a=", "True", "<|tool_call>call:f{a:"),
    *('<|"|>', "<tool_call|>", "<|channel|>final<|message|>", "<|end|>", "<|start|>assistant"),
    " to=functions.f<|channel|>commentary<|message|>",
    *"{}[]()'\",;\\ \nf<",
]
FORMATS = [*dict.fromkeys(named.CALL_FORMATS.values()), named.MISTRAL_NAMED]


def read_reply(pieces, format, structured):
    calls = AllowedCalls(format, (Tool("f", "{}", False),), False, True, False)
    wrapping = named.HARMONY_TEXT if format == named.HARMONY else None
    types = {"f": {"a": frozenset(["string"])}} if structured else {}
    reply_format = ReplyFormat(Thinking("<think>", "</think>"), calls, wrapping, types=types)
    parser = ReplyParser(reply_format, structured)
    chunks = []
    for index, piece in enumerate([*pieces, ""]):
        parser.feed(piece, last=index == len(pieces))
        reasoning, text, called = parser.take()
        parts = {"text": text, "reasoning": reasoning, "tool_calls": called}
        chunks.append(Chunk(token_ids=(), usage=Usage(0, 0, 0), **parts))
    whole = join(chunks)
    made = [(call.name, call.arguments) for call in whole.tool_calls]
    return whole.reasoning, whole.text, made, parser.afterword, parser.called


def check_reply(text, format, structured):
    whole = read_reply([text], format, structured)
    assert read_reply(list(text), format, structured) == whole
    if not whole[2] and "think>" not in text and format != named.HARMONY:
        assert whole[1] == text


@settings(max_examples=400)
@given(st.lists(st.sampled_from(REPLY_PARTS), max_size=14), st.sampled_from(FORMATS), st.booleans())
def test_a_reply_reads_alike_whole_and_a_character_at_a_time(parts, format, structured):
    check_reply("".join(parts), format, structured)
