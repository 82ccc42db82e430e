"""A server whose replies a test sets one by one, and which shows the prompts that its model got."""

from contextlib import asynccontextmanager

from tests.support import templates
from tests.support.fake import FakeRunner, script
from tests.support.server import RESPONSES, open_fake_server
from tests.support.tokenizer import byte_tokenizer


class Scripted:
    def __init__(self):
        self.reply = "ok"
        self.prompt = None

    def __call__(self, prompt, generated, key=0):
        if not generated:
            self.prompt = byte_tokenizer().decode(prompt)
        return script(self.reply)(prompt, generated)

    async def ask(self, input="Hi", *, headers=(), **body):
        return await self.server.post(RESPONSES, {"input": input, **body}, headers)

    async def prompt_for(self, input="Hi", **body):
        answer = await self.ask(input, **body)
        assert answer.status == 200, answer.body
        return self.prompt


@asynccontextmanager
async def open_scripted(step_seconds=0.0, **options):
    model = Scripted()
    runner = FakeRunner(model, step_seconds=step_seconds)
    tokenizer = byte_tokenizer(templates.HERMES)
    async with open_fake_server(runner, tokenizer=tokenizer, **options) as model.server:
        yield model
        await model.server.settle()


def calling(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
