"""An engine in FastAPI, whose replies end with their clients.  python examples/fastapi_app.py

curl -N 'localhost:8000/stream?question=Why+is+the+sky+blue'
"""

import asyncio
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

import triolet

SAMPLING = triolet.Sampling(max_tokens=500)


class ClosingResponse(StreamingResponse):
    """If a client leaves during a write, Starlette leaves the generator for the collector."""

    body_iterator: AsyncGenerator[str, None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self.body_iterator):
            await super().__call__(scope, receive, send)


def make_app(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with triolet.aio.open_engine(model) as app.state.engine:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/stream")
    async def stream(question: str) -> StreamingResponse:
        async def texts() -> AsyncIterator[str]:
            messages = [{"role": "user", "content": question}]
            async with app.state.engine.generate(messages, SAMPLING) as generation:
                async for chunk in generation:
                    yield chunk.text

        return ClosingResponse(texts(), media_type="text/plain")

    @app.get("/complete")
    async def complete(question: str, request: Request) -> PlainTextResponse:
        # FastAPI does not cancel a handler whose client has left, so this one watches for that.
        async def cancel_when_the_client_leaves() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            reply.cancel()

        messages = [{"role": "user", "content": question}]
        async with asyncio.TaskGroup() as tasks:
            reply = tasks.create_task(app.state.engine.complete(messages, SAMPLING))
            watcher = tasks.create_task(cancel_when_the_client_leaves())
            reply.add_done_callback(lambda _: watcher.cancel())
        return PlainTextResponse("" if reply.cancelled() else reply.result().text)

    return app


if __name__ == "__main__":
    uvicorn.run(make_app(*sys.argv[1:]))
