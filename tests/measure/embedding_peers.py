"""Texts a second on the embedding workloads: servers over HTTP, and libraries in this process.

pip install onnxruntime
python -m tests.measure.embedding_peers NAME=URL...

Each server has all-MiniLM-L6-v2 in float32. A library takes the texts one at a time, which wastes
nothing on padding, and in batches of 8 from all that the clients have waiting, sorted by length.
"""

import random
import statistics
import sys
import time
from collections import defaultdict
from functools import partial

import numpy as np
import onnxruntime
import trio
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from tests.support.encoders import EMBEDDER
from triolet.server.bench.rounds import BenchedServer
from triolet.server.bench.workloads import EMBEDDING, WARM_UPS, draw_calls
from triolet.server.client import first_model

ROUNDS = 3
BATCH_SIZES = 1, 8


def onnx_encoder(tokenizer):
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )

    def encode(texts, batch_size):
        texts, vectors = sorted(texts, key=len), []
        for start in range(0, len(texts), batch_size):
            inputs = tokenizer(texts[start : start + batch_size], padding=True, return_tensors="np")
            sums = (session.run(None, dict(inputs))[0] * inputs["attention_mask"][..., None]).sum(1)
            vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return vectors

    return encode


def in_process(encode, batch_size, calls, clients):
    for start in range(0, len(calls), clients):
        texts = [text for call in calls[start : start + clients] for text in call.texts]
        encode(texts, batch_size=batch_size)


def main(*servers):
    model, runs = SentenceTransformer(EMBEDDER, device="cpu"), {}
    for name, url in (server.split("=", 1) for server in servers):
        target = BenchedServer(url, trio.run(first_model, url, None, "embed"), None)
        runs[name] = partial(trio.run, target.run)
    for name, encode in {"s-t": model.encode, "ONNX": onnx_encoder(model.tokenizer)}.items():
        for size in BATCH_SIZES:
            runs[f"{name} by {size}"] = partial(in_process, encode, size)
    for workload in (WARM_UPS["embed"], *EMBEDDING):
        rates = defaultdict(list)
        for _ in range(ROUNDS):
            calls = draw_calls(workload, random.Random(), 0, 0)
            for name, run in runs.items():
                time.sleep(0.2)  # for the threads of the one before to stop spinning
                began = time.perf_counter()
                run(calls, workload.clients)
                rates[name].append(len(calls) * workload.texts / (time.perf_counter() - began))
        for name, each in rates.items() if workload in EMBEDDING else ():
            print(f"{workload.name:12} {name:20} {statistics.median(each):7.1f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
