"""What the server says of its model, its tokenizer and a request."""

from importlib.metadata import version

import anthropic
import openai
import pytest

from tests.support.clients import anthropic_client, openai_client
from tests.support.fake import FakeRunner
from tests.support.server import MESSAGES, open_fake_server, say
from tests.support.tokenizer import CHAT_TEMPLATE, EOS


async def test_the_model_card_has_what_both_sdks_require():
    async with open_fake_server() as server:
        (card,) = (await server.get("/v1/models")).json["data"]
    openai.types.Model.model_validate(card)
    assert anthropic.types.ModelInfo.model_validate(card).max_input_tokens == 2048


async def test_version_is_the_installed_one():
    async with open_fake_server() as server:
        assert (await server.get("/version")).json == {"version": version("triolet")}


async def test_anthropics_sdk_finds_the_request_id():
    async with open_fake_server() as server, anthropic_client(server.address) as client:
        reply = await client.messages.create(model="fake", messages=say(), max_tokens=1)
        assert reply._request_id == reply.id
        assert (await server.post(MESSAGES, {})).headers["request-id"]


async def test_a_request_that_timed_out_is_not_run_again():
    async with (
        open_fake_server(FakeRunner(step_seconds=0.01), request_timeout=0.05) as server,
        openai_client(server.address) as client,
    ):
        with pytest.raises(openai.APIStatusError, match="408"):
            await client.with_options(max_retries=2).responses.create(model="fake", input="Hi")
        await server.settle()
        assert await server.ended("timeout") == 1


async def test_tokenizer_info_has_the_template_and_the_special_tokens():
    async with open_fake_server() as server:
        info = (await server.get("/tokenizer_info")).json
    assert (info["chat_template"], info["bos_token"]) == (CHAT_TEMPLATE, None)
    assert info["eos_token"] == info["added_tokens_decoder"][str(EOS)]["content"] == "<|im_end|>"
    assert info["tokenizer_class"]
