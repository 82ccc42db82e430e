"""`python -m tests.support.fake_process serve MODEL ...`: the real command on a fake runner.

It has no tokenizer, so it starts quickly. A prompt's first token can make the engine misbehave.
"""

import contextlib
import threading

from tests.support.fake import FakeRunner, babble
from triolet.model.checkpoint.generation_config import GenerationDefaults
from triolet.server.cli.main import main
from triolet.server.engine import engine
from triolet.server.engine.opening import ModelFiles
from triolet.server.text.prompts import PromptEncoder

DIE, FREEZE = 1, 2
NEVER_LOADS, OVERLAPPED = "never-loads", "overlapped"


def _model(prompt, generated, key=0):
    if prompt[0] == DIE:
        raise RuntimeError("the device fell off the bus")
    if prompt[0] == FREEZE:
        threading.Event().wait()
    return babble(prompt, generated, key)


def _read_model(name, options):
    if name == NEVER_LOADS:
        print("loading", flush=True)
        threading.Event().wait()
    sizes = {"max_model_len": 16384, "kv_cache_tokens": 65536}
    runner = FakeRunner(_model, step_seconds=0.02, overlaps=name == OVERLAPPED, **sizes)
    opened = contextlib.nullcontext(runner)
    files = None, lambda *_, **__: opened, PromptEncoder(None), GenerationDefaults()
    return ModelFiles(*files, name=name, options=options, adapters={})


def install():
    engine.read_model = _read_model


if __name__ == "__main__":
    install()
    main(prog_name="triolet")
