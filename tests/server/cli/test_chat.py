import signal
import subprocess
from contextlib import nullcontext
from types import SimpleNamespace

from click.testing import CliRunner

from tests.support.fake import FakeRunner, babble, script
from tests.support.processes import TRIOLET, open_child
from tests.support.server import open_fake_server
from tests.support.tokenizer import byte_tokenizer
from triolet.server.cli import chat


async def test_ctrl_c_stops_the_reply_and_keeps_the_conversation():
    prompts = []

    def model(prompt, generated, key):
        prompts.append(byte_tokenizer().decode(prompt))
        if prompts[-1].count("user") == 1 and "first" in prompts[-1]:
            return (script("Once") if len(generated) < 4 else babble)(prompt, generated)
        return script("\x1b[2JDone")(prompt, generated)

    async with open_fake_server(FakeRunner(model, step_seconds=0.02), api_key="k") as server:
        command = *TRIOLET, "chat", "--url", f"{server.address.url}/v1", "--api-key", "k"
        async with open_child(*command, stdin=subprocess.PIPE) as child:
            await child.process.stdin.send_all(b"first\n")
            await child.says("Once")
            child.process.send_signal(signal.SIGINT)
            await child.says(r"\[stopped\]")
            await server.settle()
            await child.process.stdin.send_all(b"second\n")
            await child.says("Done")
            assert "first<|im_end|>\n<|im_start|>assistant\nOnce" in prompts[-1]
            await child.process.stdin.send_all(b"x" * 3000 + b"\n/clear\nthird")
            await child.process.stdin.aclose()
            assert await child.exit_status() == 0
    assert "maximum context length" in child.output
    assert "\x1b" not in child.output
    assert prompts[-1].startswith("<|im_start|>user\nthird")


async def test_a_model_in_the_same_process(tiny_model):
    command = *TRIOLET, "chat", tiny_model, "--max-model-len", "30"
    async with open_child(*command, stdin=subprocess.PIPE) as child:
        await child.process.stdin.send_all(b"Hi\n")
        await child.says(r"(?s)> .+> ")
        child.process.send_signal(signal.SIGINT)
        assert await child.exit_status() == 0
        await child.process.stdin.aclose()
    assert "Error" not in child.output


def test_the_one_adapter_that_is_given_answers(monkeypatch):
    asked = []

    def generate(messages, model):
        asked.append(model)
        raise SystemExit

    engine = SimpleNamespace(generate=generate)
    monkeypatch.setattr(chat, "open_engine", lambda *_, **__: nullcontext(engine))
    monkeypatch.setattr(chat, "start_logging", lambda: None)
    monkeypatch.setattr(chat._Conversation, "run", lambda self: self._ask([], print))
    words = ["base", "--lora-modules", "a=x"]
    CliRunner().invoke(chat.chat, words)
    assert asked == ["a"]
    refused = CliRunner().invoke(chat.chat, [*words, "--lora-modules", "b=y"])
    assert "only the adapter to chat with" in refused.output
