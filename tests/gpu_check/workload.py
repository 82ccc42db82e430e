"""The load that Triolet and its baseline both get."""

from itertools import product

from tests.gpu_check.models import QWEN3_8B, TINY

SAMPLINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
}


def config_of(rehearsal):
    return TINY if rehearsal else QWEN3_8B


def runs_of(rehearsal):
    """Each run's name, its kind of sampling, and its flags for tests.support.load."""
    counts = (1, 4) if rehearsal else (1, 4, 64, 256)
    for seed, (kind, clients) in enumerate(product(SAMPLINGS, counts)):
        flags = {"clients": clients, "seed": seed, "vocab-size": config_of(rehearsal)["vocab_size"]}
        if rehearsal:
            flags |= {"prompt": "3-40", "output": "2-30", "seconds": 0.6, "warm-up": 0.1}
        else:  # many clients that start at once take a while to spread out
            flags |= {"prompt": "30-430", "output": "20-380", "seconds": 7}
            flags["warm-up"] = 4 if clients > 4 else 1
        yield f"{clients} {kind}", kind, [f"--{name}={value}" for name, value in flags.items()]
