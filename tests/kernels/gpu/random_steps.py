"""Runs every kind of step on the simulated GPU, and prints what was compiled and launched.

python -m tests.kernels.gpu.random_steps FOLDER OPTIONS_AS_JSON
"""

import json
import random
import sys

import numpy as np
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.simulated_gpu import OPTIONS, SimulatedGpu
from triolet.model.checkpoint.locate import find_checkpoint
from triolet.model.options import ModelOptions
from triolet.model.runtime.interface import Draws, SamplerSettings, logit_bias
from triolet.model.runtime.loader import open_runner
from triolet.scheduler.batch import Batch, Span

SETTINGS = [
    SamplerSettings(),
    SamplerSettings(temperature=1, top_p=0.9, top_k=7, min_p=0.1, logprobs=3),
    SamplerSettings(repetition_penalty=1.1, frequency_penalty=1, logit_bias=logit_bias({3: 1})),
]


class TorchCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.count += not function.is_view
        return function(*arguments, **keywords or {})


def random_step(chance, capacity):
    """Decoding, with or without prompts and drafts beside it."""
    limits, spans = capacity.limits, []
    count = chance.choice([1, chance.randint(1, limits.max_num_seqs), limits.max_num_seqs])
    spare, longest = capacity.max_num_batched_tokens - count, chance.choice([1, 4, 300])
    spare_logits = limits.max_logit_rows - count
    for key in range(count):
        more = min(spare, chance.randrange(longest))
        drafts = min(spare_logits, more, chance.choice([0, 3]))
        spare, spare_logits, start = spare - more, spare_logits - drafts, chance.randrange(1700)
        blocks = (0,) * ((start + more) // 16 + 1)
        spans.append(Span(key, start, (1,) * (1 + more), blocks, 1 + drafts, drafts))
    mask = np.full(-(-capacity.vocab_size // 32), -1, np.int32)
    masks = dict.fromkeys(range(chance.randint(0, count)), mask)
    return Batch.of(spans), Draws(chance.choices(SETTINGS, k=count), masks=masks)


def main(folder, given):
    gpu, options = SimulatedGpu(), ModelOptions(**OPTIONS | json.loads(given))
    with open_runner(find_checkpoint(folder, options), options, lambda: None) as runner:
        early, gpu.compiled, gpu.captures = gpu.compiled, [], 0
        chance, launches = random.Random(0), []
        for _ in range(40 if options.enforce_eager else 200):
            batch, draws = random_step(chance, runner.capacity)
            with TorchCalls() as calls:
                gpu.launches = 0
                runner.forward(batch)
                runner.sample(draws)()
            launches.append(gpu.launches + calls.count)
    late = {"compiled": gpu.compiled, "captures": gpu.captures}
    print(json.dumps({"warm_up": early, "late": late, "most_launches": max(launches)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
