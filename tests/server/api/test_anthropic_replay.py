"""What Anthropic's SDK makes of a stream can be sent back."""

import pytest

from tests.support.clients import anthropic_client
from tests.support.responses import calling, open_scripted
from tests.support.server import say


@pytest.mark.parametrize("arguments", ["[]", "[1]", "5"])
async def test_streamed_arguments_that_are_no_object_can_be_replayed(arguments):
    async with open_scripted() as model, anthropic_client(model.server.address) as client:
        model.reply = calling("clock", arguments)
        ask = {"model": "fake", "max_tokens": 99, "tools": [{"name": "clock", "input_schema": {}}]}
        async with client.messages.stream(messages=say(), **ask) as stream:
            (use,) = (await stream.get_final_message()).content
        call = {"type": "tool_use", "id": use.id, "name": use.name, "input": use.input}
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Bad arguments"}
        history = [*say(), {"role": "assistant", "content": [call]}, *say([result])]
        await client.messages.create(messages=history, **ask)
        assert "Bad arguments" in model.prompt
