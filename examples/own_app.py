"""The engine inside your own Quart-Trio application, with Triolet's API under /llm.

python examples/own_app.py [MODEL] [PORT]
curl 'http://127.0.0.1:8000/mood?text=What+a+day'
"""

import sys
from typing import Any

import trio
from hypercorn.config import Config
from hypercorn.middleware.dispatcher import TrioDispatcherMiddleware
from hypercorn.trio import serve
from quart import request
from quart_trio import QuartTrio

import triolet

MOODS = triolet.Sampling(temperature=0, structured_outputs={"choice": ["happy", "sad"]})


def make_app(engine: triolet.Engine) -> Any:
    app = QuartTrio(__name__)

    @app.get("/mood")
    async def mood() -> tuple[dict[str, str], int]:
        question = f"Is this happy or sad? {request.args.get('text', '')}"
        try:  # If the client leaves, Quart cancels this task, and that releases the sequence.
            reply = await engine.complete([{"role": "user", "content": question}], MOODS)
        except triolet.RequestError as error:
            return {"error": str(error)}, 400
        return {"mood": reply.text}, 200

    return TrioDispatcherMiddleware({"/llm": triolet.create_app(engine), "": app})


async def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", port: str = "8000") -> None:
    async with triolet.open_engine(model) as engine:
        await serve(make_app(engine), Config.from_mapping(bind=f"127.0.0.1:{port}"))


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
