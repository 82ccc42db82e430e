"""Label reviews from a plain script, with no event loop.  python examples/script.py [MODEL]"""

import sys
from typing import Literal

from pydantic import BaseModel

import triolet

REVIEWS = ["Best soup in town.", "Cold, late and overpriced.", "We will be back next week!"]


class Verdict(BaseModel, extra="forbid"):
    mood: Literal["happy", "unhappy"]


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    question = "Is this customer happy or unhappy? Answer in JSON.\n\n"
    chats = [[{"role": "user", "content": question + review}] for review in REVIEWS]
    sampling = triolet.Sampling(max_tokens=200, temperature=0, structured_outputs=Verdict)
    with triolet.blocking.open_engine(model) as engine:
        replies = engine.complete_many(chats, sampling, progress=True)
    for review, reply in zip(REVIEWS, replies, strict=True):
        print(f"{Verdict.model_validate_json(reply.text).mood}: {review}")


if __name__ == "__main__":
    main(*sys.argv[1:])
