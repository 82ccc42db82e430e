"""A user's program, for mypy alone. Each `type: ignore` marks a mistake that it must find."""

from functools import partial
from pathlib import Path
from typing import assert_type

import trio
from pydantic import BaseModel

import triolet
from triolet import Reply, Sampling, create_app, open_engine, serve


class City(BaseModel):
    name: str


async def mistakes(e: triolet.Engine, b: triolet.blocking.Engine, a: triolet.aio.Engine) -> None:
    open_engine("m", max_modle_len="x")  # type: ignore[call-arg]
    open_engine("m", max_model_len="x")  # type: ignore[arg-type]
    open_engine("m", quantization="int3")  # type: ignore[arg-type]
    open_engine()  # type: ignore[call-arg]
    triolet.blocking.open_engine("m", quantization="int3")  # type: ignore[arg-type]
    triolet.aio.open_engine("m", max_modle_len=1)  # type: ignore[call-arg]
    await serve(e, prot="x")  # type: ignore[call-arg]
    await serve(e, port="x")  # type: ignore[arg-type]
    await serve(e, stall_timeout="x")  # type: ignore[arg-type]
    await serve(a)  # type: ignore[arg-type]
    create_app(e, port=1)  # type: ignore[call-arg]
    triolet.nonsense()  # type: ignore[attr-defined]
    await e.complete("a", {"max_tokens": 3})  # type: ignore[arg-type]
    b.complete("a", modle="x")  # type: ignore[call-arg]
    await a.tokenize(3)  # type: ignore[arg-type]
    Sampling(structured_outputs=int)  # type: ignore[arg-type]


async def on_trio(nursery: trio.Nursery, done: trio.Event) -> None:
    assert_type(triolet.__version__, str)
    open_engine(model=Path("m"), speculative_model=Path("d"), lora_modules={"a": Path("a")})
    open_engine("m", speculative_model="d", lora_modules=["a=b"], served_model_name=["a", "b"])
    open_engine("m", speculative_model=None, mm_processor_kwargs={"size": 1}, step_timeout=5)
    async with open_engine("m", max_model_len=512, quantization="int4") as engine:
        assert_type(engine, triolet.Engine)
        sampling = Sampling(structured_outputs=City, stop="\n", logit_bias={1: 2})
        assert_type(await engine.complete_many(["a"], sampling, n=2, progress=True), list[Reply])
        async with engine.generate([{"role": "user", "content": "Hi"}]) as generation:
            assert_type(generation.so_far, triolet.PartialReply)
        await serve(engine=[engine], port=0, allowed_origins="*", shutdown_trigger=done.wait)
        await nursery.start(partial(serve, engine, api_key="k", allowed_origins=["*"]))
        await serve(engine, uds=Path("s"), ssl_certfile=Path("c"), ssl_keyfile=Path("k"))
        nursery.start_soon(serve, engine)
        create_app(engine=open_engine("m"), request_timeout=None).route("/")


def blocking() -> None:
    with triolet.blocking.open_engine(model="m", dtype="float32") as engine:
        assert_type(engine.complete(prompt="a", model="m"), Reply)
        assert_type(engine.complete_many(["a"], progress=print), list[Reply])
        assert_type(engine.complete_many(["a"], return_exceptions=True), list[Reply | Exception])
        with engine.generate("a") as generation:
            assert_type(next(generation), triolet.Chunk)


async def on_asyncio() -> None:
    async with triolet.aio.open_engine("m", device="cpu") as engine:
        assert_type(await engine.tokenize("a"), list[int])
        assert_type(await engine.complete_many(["a"]), list[Reply])
        assert_type(await engine.rerank("a", ["b"], top_n=1), list[triolet.Ranked])
