"""The time to the first token about one picture beside transformers', and what a close costs.

python -m tests.measure.images [LONGEST_EDGE]
"""

import statistics
import sys
import time
from collections import defaultdict
from functools import partial

import torch
import trio
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.images import SMOLVLM, asking, picture
from tests.support.processes import TRIOLET, open_child
from tests.support.server import CHAT, Server, say

ROUNDS, CLOSES = 2, 8
QUESTION = "What is this?"


def first_token(model, processor, image):
    parts = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    inputs = processor.apply_chat_template(
        say(parts), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)


async def main(edge="1024"):
    size = {"longest_edge": int(edge)}
    processor, times = AutoProcessor.from_pretrained(SMOLVLM, size=size), defaultdict(list)
    load = partial(AutoModelForImageTextToText.from_pretrained, SMOLVLM)
    peers = {
        f"transformers in {kind}": load(dtype=kind) for kind in (torch.float32, torch.bfloat16)
    }
    flags = "--port", "0", "--mm-processor-kwargs", f'{{"size": {{"longest_edge": {edge}}}}}'
    async with (
        open_child(*TRIOLET, "serve", SMOLVLM, *flags) as child,
        open_child(*TRIOLET, "serve", SMOLVLM, *flags, "--quantization", "int8") as other,
    ):
        server, rounded = [Server(None, None, await each.address()) for each in (child, other)]

        async def ask(*parts, of=server):
            assert (
                await of.post(CHAT, {"messages": asking(*parts), "max_tokens": 1})
            ).status == 200

        async def timed(name, work):
            began = time.perf_counter()
            await work
            times[name].append(time.perf_counter() - began)

        for seed in range(ROUNDS):
            image = picture(seed, 640, 480)
            await timed("Triolet", ask(image, QUESTION))
            await timed("Triolet, another question", ask(image, "And its colours?"))
            await timed("Triolet in int8", ask(image, QUESTION, of=rounded))
            for name, model in peers.items():
                await timed(name, trio.to_thread.run_sync(first_token, model, processor, image))
        for seed in range(CLOSES):
            async with server.begin(CHAT, {"messages": asking(picture(99 + seed, 640, 480))}):
                await trio.sleep(0.7 + 0.13 * seed)
                assert await server.metric("triolet_num_requests_prefilling") == 1
            await timed("from a close to the next reply", ask(f"Say {seed}."))
            assert await server.metric("triolet_num_requests_running") == 0
    for name, each in times.items():
        print(f"{name:36} median {statistics.median(each):5.2f} s, worst {max(each):5.2f} s")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
