"""Runs every causal architecture in transformers, as a tiny checkpoint, against transformers.

python -m tests.measure.architectures [MODEL_TYPE ...]

Each goes through its own module. One with a native family also runs as it would by default.
"""

import collections
import logging
import sys
import tempfile
import textwrap
import warnings

import transformers
import trio

from tests.support.architectures import causal_types, judge
from triolet.model.networks.families import FAMILIES

FEWEST_MATCHES = 100


async def main(*chosen):
    outcomes = collections.defaultdict(list)
    for model_type in chosen or causal_types():
        for implementation in ("transformers", "auto")[: 1 + (model_type in FAMILIES)]:
            with tempfile.TemporaryDirectory() as folder:
                kind, detail = await judge(
                    folder, model_type, tolerance=1e-3, model_impl=implementation
                )
            detail = detail.partition("through transformers: ")[2] or detail
            print(f"{model_type:26} {implementation:12} {kind:8} {detail}", flush=True)
            outcomes[kind, implementation].append(model_type)
    print(f"\ntransformers {transformers.__version__}")
    for (kind, implementation), model_types in sorted(outcomes.items()):
        print(f"\n{kind} with --model-impl {implementation}: {len(model_types)}")
        print(textwrap.fill(" ".join(model_types), 100, break_on_hyphens=False))
    failed = any(kind in ("WRONG", "unbuilt") for kind, _ in outcomes)
    return failed or (not chosen and len(outcomes["matches", "transformers"]) < FEWEST_MATCHES)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    sys.exit(trio.run(main, *sys.argv[1:]))
