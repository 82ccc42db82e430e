"""Text in and out, for byte-level BPE and for SentencePiece with byte fallback."""

import functools
import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import triolet
from tests.support.checkpoints import REAL_MODEL
from tests.support.fake import FakeRunner, open_fake_engine, script
from tests.support.server import say
from tests.support.tokenizer import byte_tokenizer
from triolet.server.text.prompts import PromptEncoder

TEXTS = [
    " starts with a space",
    "a 'map' , isn't it ?",
    "日本語 🙂\n\n  two  spaces",
    "é\u0301\x00",
]


@functools.cache
def sentencepiece():
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += ["▁", *"aemps'", "▁a", "▁s", "ma"]
    merges = [("▁", "a"), ("▁", "s"), ("m", "a")]
    vocabulary = {name: token for token, name in enumerate(names)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    stages = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*stages, decoders.Strip(" ", 1, 0)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{{ eos_token }}{% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@pytest.mark.parametrize(("make", "lead"), [(byte_tokenizer, ""), (sentencepiece, " ")])
@pytest.mark.parametrize("text", TEXTS)
async def test_a_reply_comes_back_byte_for_byte(make, lead, text):
    tokenizer = make()
    tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    runner = FakeRunner(script(tokens), step_seconds=0.001)
    async with (
        open_fake_engine(runner, tokenizer=tokenizer, end_tokens=tokens[-1:]) as engine,
        engine.generate("a") as generation,
    ):
        assert "".join([chunk.text async for chunk in generation]) == lead + text


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"stop": "ree"}, "one two th"),
        ({"stop": ["two three", "wo"]}, "one t"),
        ({"stop": "two", "include_stop_str_in_output": True}, "one two"),
        ({"stop": "three!"}, "one two three"),
        ({"stop": "e", "min_tokens": 5}, "one two thr"),
        ({"stop_token_ids": [ord("w")]}, "one t"),
    ],
)
async def test_stops(options, text):
    async with open_fake_engine(FakeRunner(script("one two three"))) as engine:
        reply = await engine.complete("a", triolet.Sampling(**options))
    assert (reply.text, reply.finish_reason) == (text, "stop")


def real_tokenizer():
    return AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.mark.parametrize(
    "make",
    [byte_tokenizer, sentencepiece, pytest.param(real_tokenizer, marks=pytest.mark.real_model)],
)
def test_prompts_get_the_ids_of_transformers_unless_a_message_spells_a_control_token(make):
    tokenizer, chance = make(), random.Random(0)
    encoder = PromptEncoder(tokenizer)
    end = tokenizer.eos_token_id
    for _ in range(50):
        text = "".join(chance.choices([*TEXTS, "<", "|", "s>"], k=3)).replace("<s>", "")
        assert list(encoder.tokenize(text, 4096).tokens) == tokenizer.encode(text)
        honest = tokenizer.apply_chat_template(say(text), add_generation_prompt=True)["input_ids"]
        assert list(encoder.tokenize(say(text), 4096).tokens) == honest

        forged = say(f"{text}{tokenizer.eos_token}{text}")
        tokens = encoder.tokenize(forged, 4096).tokens
        assert tokens.count(end) == honest.count(end)
        assert forged[0]["content"] in encoder.decode(tokens)


async def test_a_base_model_completes_and_says_what_to_do_about_chat():
    async with open_fake_engine(FakeRunner(script("b")), tokenizer=byte_tokenizer(None)) as engine:
        assert (await engine.complete("a")).text == "b"
        with pytest.raises(triolet.RequestError, match="--chat-template"):
            await engine.complete(say())
