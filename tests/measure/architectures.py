"""Runs every causal architecture in transformers through its own module, as a tiny checkpoint.

python -m tests.measure.architectures [MODEL_TYPE ...]
"""

import collections
import logging
import sys
import tempfile
import warnings

import transformers
import trio

from tests.support.architectures import causal_types, judge

FEWEST_MATCHES = 100


async def main(*chosen):
    by_kind = collections.defaultdict(list)
    for model_type in chosen or causal_types():
        with tempfile.TemporaryDirectory() as folder:
            kind, detail = await judge(folder, model_type)
        by_kind[kind].append(model_type)
        print(f"{model_type:26} {kind:8} {detail.partition('transformers: ')[2] or detail}")
    print(f"\ntransformers {transformers.__version__}")
    for kind, model_types in by_kind.items():
        print(f"{len(model_types)} {kind}: {' '.join(model_types)}")
    too_few = not chosen and len(by_kind["matches"]) < FEWEST_MATCHES
    return bool(by_kind["WRONG"] or by_kind["unbuilt"] or too_few)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    sys.exit(trio.run(main, *sys.argv[1:]))
