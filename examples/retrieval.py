"""Answer from a few notes: embed them, rerank the nearest, and have a chat model read the best.

triolet serve HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
    cross-encoder/ms-marco-MiniLM-L6-v2
python examples/retrieval.py [URL] [QUESTION]
"""

import sys
from typing import Any

import httpx
import numpy as np
import trio

NOTES = [
    "The greenhouse is watered on Mondays and Fridays.",
    "The spare key to the shed hangs behind the kitchen door.",
    "The shed was painted green last spring.",
    "Bicycles are kept in the cellar, and the pump is on the shelf above them.",
    "The boiler is serviced every October.",
    "Glass is collected on the first Tuesday of the month.",
]


async def main(url: str = "http://127.0.0.1:8000", question: str = "How do I get into the shed?"):
    async with httpx.AsyncClient(base_url=url, timeout=60) as client:

        async def post(path: str, **body: Any) -> Any:
            # With no `model`, each request goes to the first model that can do its job.
            return (await client.post(path, json=body)).raise_for_status().json()

        embedded = await post("/v1/embeddings", input=[question, *NOTES])
        asked, *vectors = [each["embedding"] for each in embedded["data"]]
        nearest = [NOTES[index] for index in np.argsort(-np.dot(vectors, asked))[:3]]

        ranked = await post("/v1/rerank", query=question, documents=nearest, top_n=1)
        best = nearest[ranked["results"][0]["index"]]
        print(f"Source: {best}")

        messages = [{"role": "user", "content": f"{best}\n\nAnswer from that note: {question}"}]
        reply = await post("/v1/chat/completions", messages=messages, max_tokens=40, temperature=0)
        print(f"Answer: {reply['choices'][0]['message']['content']}")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
