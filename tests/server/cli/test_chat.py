import os
import signal
import subprocess
import termios
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace

import trio
from click.testing import CliRunner

from tests.support.fake import FakeRunner, babble, script
from tests.support.hosts import happens
from tests.support.processes import TRIOLET, open_child
from tests.support.server import open_fake_server
from tests.support.tokenizer import byte_tokenizer
from triolet.server.cli import chat
from triolet.server.common.sampling import Sampling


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
            await child.process.stdin.send_all(b"/clear the second\n")
            await child.says("Done")
            assert "first<|im_end|>\n<|im_start|>assistant\nOnce" in prompts[-1]
            assert "user\n/clear the second" in prompts[-1]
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

    def generate(messages, sampling, model):
        asked.append((model, sampling))
        raise SystemExit

    engine = SimpleNamespace(generate=generate)
    monkeypatch.setattr(chat, "open_engine", lambda *_, **__: nullcontext(engine))
    monkeypatch.setattr(chat, "start_logging", lambda: None)
    monkeypatch.setattr(chat._Conversation, "run", lambda self: self._ask([], print))
    words = ["base", "--lora-modules", "a=x", "--top-k", "3", "--stop", "x", "--stop", "y"]
    CliRunner().invoke(chat.chat, words)
    assert asked == [("a", Sampling(top_k=3, stop=["x", "y"]))]
    refused = CliRunner().invoke(chat.chat, [*words, "--lora-modules", "b=y"])
    assert "only the adapter to chat with" in refused.output


def test_a_bad_sampling_flag_is_named_before_anything_loads():
    result = CliRunner().invoke(chat.chat, ["m", "--top-p", "2"])
    assert result.exit_code == 2
    assert "--top-p must be a number from 0 to 1" in result.output


class Terminal:
    def __init__(self, keyboard, device):
        self.keyboard, self.device, self.screen = keyboard, device, b""

    @property
    def is_raw(self):
        return not termios.tcgetattr(self.device)[3] & termios.ICANON

    async def watch(self):
        while True:
            await trio.lowlevel.wait_readable(self.keyboard)
            self.screen += os.read(self.keyboard, 4096)

    async def type(self, keys, until):
        """At the prompt, and wait for the program to show something new."""
        assert await happens(lambda: self.is_raw)
        self.screen = b""
        os.write(self.keyboard, keys)
        assert await happens(lambda: until in self.screen), self.screen


@asynccontextmanager
async def open_terminal(*command):
    terminal = Terminal(*os.openpty())
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal.device)
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    process = await trio.lowlevel.open_process(command, env=environment, **streams)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(terminal.watch)
            yield terminal, process
            nursery.cancel_scope.cancel()
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
        os.close(terminal.keyboard)
        os.close(terminal.device)


async def test_on_a_terminal_a_paste_is_one_message_and_a_command_is_none():
    asked = []

    def model(prompt, generated, key):
        question = byte_tokenizer().decode(prompt).split("user\n")[-1].split("<|im_end|>")[0]
        asked.extend([question] * (not generated))
        return script("Done and more")(prompt, generated)

    async with open_fake_server(FakeRunner(model)) as server:
        command = *TRIOLET, "chat", "--url", server.address.url, "--max-tokens", "4"
        async with open_terminal(*command) as (terminal, process):
            await terminal.type(b"/help\r", b"Alt-Enter")
            await terminal.type(b"/claer now\r", b"There is no command /claer")
            await terminal.type(b"/exit codes in bash?\r", b"/exit takes no text")
            typed = {
                b"\x1b[200~  if a:\r\tb\r/clear\r\x1b[201~\r": "  if a:\n\tb\n/clear",
                b"unmarked\r\tpaste\r": "unmarked\n\tpaste",
                b"\x1b[A!\r": "unmarked\n\tpaste!",
                b"ac\x1b[Db\x05\x1b\rd\xff\r": "abc\nd\ufffd",
                b" /help\r": "/help",
                b"/etc/hosts is?\r": "/etc/hosts is?",
            }
            for keys in typed:
                await terminal.type(keys, b"reached --max-tokens")
                assert b"more" not in terminal.screen
            assert asked == list(typed.values())
            await terminal.type(b"unsent", b"unsent")
            process.send_signal(signal.SIGINT)
            assert await process.wait() == 0
            assert not terminal.is_raw
