"""`triolet.aio`: leaving a block is the release, however often the task is cancelled."""

import asyncio
import functools
import socket

import anyio
import pytest
import trio
import uvicorn

import triolet
from examples import fastapi_app
from tests.support.fronts import PATIENCE, held_by
from triolet import Sampling, aio

SHORT = Sampling(max_tokens=8, temperature=0)
ENDLESS = Sampling(temperature=0)


def on_asyncio(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


async def reached(hold):
    assert await asyncio.to_thread(hold.reached.wait, PATIENCE)


async def cancel_again_and_again(task, hold, then=None):
    await reached(hold)
    for _ in range(50):
        task.cancel()
        await asyncio.sleep(0)
    assert then is None or await asyncio.to_thread(then.wait, PATIENCE)
    is_waiting = not task.done()
    hold.open()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert is_waiting


async def read_all(engine):
    async with engine.generate("Hi", ENDLESS) as generation:
        return [chunk async for chunk in generation]


CALLS = {
    "generate": read_all,
    "complete": lambda engine: engine.complete("Hi", ENDLESS),
    "complete_many": lambda engine: engine.complete_many(["Hi"] * 100, ENDLESS),
}


@on_asyncio
async def test_many_tasks_share_an_engine(fake):
    prompts, loops = [f"Prompt {index}" for index in range(200)], set()
    async with aio.open_engine("fake") as engine:
        apart = await asyncio.gather(*(engine.complete(prompt, SHORT) for prompt in prompts))
        together = await engine.complete_many(
            prompts, SHORT, progress=lambda *_: loops.add(asyncio.get_running_loop())
        )
        assert [reply.text for reply in apart] == [reply.text for reply in together]
        assert loops == {asyncio.get_running_loop()}
        assert await engine.detokenize(await engine.tokenize("Hi")) == "Hi"
    fake.assert_closed()


@pytest.mark.parametrize("call", CALLS)
@on_asyncio
async def test_a_task_cancelled_again_in_its_clean_up_has_released_by_the_next_line(fake, call):
    held = []

    async def caller():
        try:
            await CALLS[call](engine)
        finally:
            held.append(held_by(engine))

    async with aio.open_engine("fake") as engine:
        fake.stepping.close()
        task = asyncio.create_task(caller())
        await cancel_again_and_again(task, fake.stepping, fake.release_sent)
        assert held == [0]
        assert fake.runner.steps == 1 or call == "complete_many"  # whose tasks leave one by one
        assert (await engine.complete("Hi", SHORT)).finish_reason == "length"


@pytest.mark.parametrize("stage", ["loading", "closing"])
@on_asyncio
async def test_cancels_while_loading_or_closing_wait_until_the_engine_has_closed(fake, stage):
    async def program():
        try:
            async with aio.open_engine("fake"):
                assert stage == "closing"
        finally:
            fake.assert_closed()

    (hold := getattr(fake, stage)).close()
    await cancel_again_and_again(asyncio.create_task(program()), hold)


@on_asyncio
async def test_anyios_cancellation_waits_for_the_release_and_does_not_spin(fake):
    scope = anyio.CancelScope()

    async def caller():
        with scope:
            await read_all(engine)
        return held_by(engine)

    async with aio.open_engine("fake") as engine:
        fake.stepping.close()
        task = asyncio.create_task(caller())
        await reached(fake.stepping)
        scope.cancel()
        for _ in range(100):
            await asyncio.sleep(0)
        cancels, is_waiting = task.cancelling(), not task.done()
        fake.stepping.open()
        assert (await task, cancels, is_waiting, scope.cancelled_caught) == (0, 1, True, True)


@on_asyncio
async def test_a_read_that_times_out_loses_no_chunk(fake):
    async with aio.open_engine("fake") as engine:
        expected = await engine.complete("Hi", SHORT)
        fake.stepping.close()
        async with engine.generate("Hi", SHORT) as generation:
            for _ in range(3):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(generation), 0.001)
            fake.stepping.open()
            assert "".join([chunk.text async for chunk in generation]) == expected.text
        assert generation.so_far.token_ids == expected.token_ids


@on_asyncio
async def test_a_death_fails_every_task_and_the_block(fake):
    async def program():
        async with aio.open_engine("fake") as engine:
            fake.die()
            for _ in range(2):
                calls = (call(engine) for call in CALLS.values())
                for error in await asyncio.gather(*calls, return_exceptions=True):
                    assert isinstance(error, triolet.EngineError)
                    assert "fell off" in str(error)

    with pytest.raises(triolet.EngineError, match="fell off"):
        await program()
    fake.assert_closed()


@on_asyncio
async def test_the_blocking_front_works_inside_a_running_loop_as_in_a_notebook(fake):
    with triolet.blocking.open_engine("fake") as engine:
        assert len(engine.complete("Hi", SHORT).text) == 8


def test_the_wrong_event_loop_is_told_which_front_to_use():
    async def enter(front):
        async with front.open_engine("m"):
            pass

    with pytest.raises(RuntimeError, match=r"triolet\.aio\.open_engine.*triolet\.blocking"):
        asyncio.run(enter(triolet))
    with pytest.raises(RuntimeError, match=r"Under Trio, use triolet\.open_engine"):
        trio.run(enter, aio)


@pytest.mark.parametrize("route", ["stream", "complete"])
@on_asyncio
async def test_a_client_that_leaves_fastapi_ends_its_generation(fake, route):
    app, answered = fastapi_app.make_app("fake"), asyncio.Event()

    async def watched(scope, receive, send):
        try:
            await app(scope, receive, send)
        finally:
            answered.set()

    server = uvicorn.Server(uvicorn.Config(watched, log_config=None, ws="none", lifespan="on"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        fake.stepping.close()
        _, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(f"GET /{route}?question=Hi HTTP/1.1\r\nHost: test\r\n\r\n".encode())
        await reached(fake.stepping)
        writer.close()
        await writer.wait_closed()
        assert await asyncio.to_thread(fake.release_sent.wait, PATIENCE)
        assert held_by(app.state.engine) > 0
        fake.stepping.open()
        await answered.wait()
        assert (held_by(app.state.engine), fake.runner.steps) == (0, 1)
        server.should_exit = True
        await serving
    fake.assert_closed()


@on_asyncio
async def test_a_client_that_leaves_fastapi_during_a_write_ends_its_generation(fake):
    app, writing = fastapi_app.make_app("fake"), asyncio.Event()

    async def receive():
        await writing.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        if message.get("body"):
            writing.set()
            await asyncio.Future()

    scope = {"type": "http", "method": "GET", "path": "/stream", "headers": []}
    async with app.router.lifespan_context(app):
        await app(scope | {"query_string": b"question=Hi"}, receive, send)
        assert held_by(app.state.engine) == 0
        assert app.state.engine.statistics().generated_tokens < fastapi_app.SAMPLING.max_tokens
