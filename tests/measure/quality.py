"""How far a quantized model's predictions are from float32's, on the Python language reference.

python -m tests.measure.quality MODEL [--quantization int8|int4] [--kv-cache-dtype int8|fp8]
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

from tests.support.oracle import load_reference
from triolet.kernels.interface import BLOCK_SIZE
from triolet.model.checkpoint.locate import find_checkpoint
from triolet.model.options import ModelOptions
from triolet.model.runtime.loader import fetch_weights, open_runner
from triolet.scheduler.batch import Batch, Span

WINDOWS, LENGTH, CHUNK = 8, 512, 64
TEXT = "\n".join(topics[name] for name in sorted(topics))


def logprobs_of(runner, tokens):
    blocks, rows = tuple(range(LENGTH // BLOCK_SIZE)), []
    for start in range(0, LENGTH, CHUNK):
        span = Span(0, start, tuple(tokens[start : start + CHUNK]), blocks, CHUNK)
        runner.forward(Batch.of([span]))
        rows.append(runner.executor.model.logits[:CHUNK].log_softmax(dim=1))
    return torch.cat(rows)


def main(name, **rounding):
    options = ModelOptions(**rounding, max_model_len=LENGTH, device="cpu")
    tokens = AutoTokenizer.from_pretrained(name).encode(TEXT[:50_000], verbose=False)
    reference, divergences, agreements = load_reference(name), [], []
    fetch_weights(checkpoint := find_checkpoint(name, options), options)
    with open_runner(checkpoint, options, lambda: None) as runner:
        for start in range(0, WINDOWS * LENGTH, LENGTH):
            window = tokens[start : start + LENGTH]
            # The second half of each window, as llama.cpp's own measure takes it.
            ours = logprobs_of(runner, window)[LENGTH // 2 : -1]
            with torch.no_grad():
                logits = reference(torch.tensor([window])).logits[0, LENGTH // 2 : -1]
            exact = logits.log_softmax(dim=1)
            divergences.append((exact.exp() * (exact - ours)).sum(dim=1))
            agreements.append((exact.argmax(dim=1) == ours.argmax(dim=1)).float())
    divergence, agreement = torch.cat(divergences), torch.cat(agreements)
    print(f"{len(divergence)} tokens: KL {divergence.mean():.6f}, top-1 {agreement.mean():.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype", default="auto")
    main(**vars(parser.parse_args()))
