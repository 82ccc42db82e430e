"""The five founding scenarios, over HTTP against the `triolet` command."""

import trio

from tests.gpu_check.models import QWEN3_8B, TINY, dummy_checkpoint
from tests.gpu_check.report import REPORT
from tests.gpu_check.served import open_served
from tests.support.founding import ENGINE_OPTIONS, SCENARIOS, early_breaks, run_scenario

# On a card a tiny model would finish its streams before their clients could leave.
ON_A_CARD = QWEN3_8B | {"num_hidden_layers": 12, "vocab_size": TINY["vocab_size"]}


def run(rehearsal):
    return trio.run(check, [each for each in SCENARIOS if each is not early_breaks], rehearsal)


def with_the_sdk(rehearsal):
    """Apart, since it alone needs the openai package."""
    return trio.run(check, [early_breaks], rehearsal)


async def check(scenarios, rehearsal):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE_OPTIONS.items()]
    # The scenarios compare replies from different batches, which a GPU otherwise rounds apart.
    flags += ["--deterministic", "--log-level=warning"]
    config = TINY | {"hidden_size": 512, "intermediate_size": 2048} if rehearsal else ON_A_CARD
    with dummy_checkpoint(config, tokenizer=True) as folder:
        async with open_served(folder, rehearsal, *flags) as address:
            for scenario in scenarios:
                with REPORT.case(scenario.__name__) as figures:
                    began = trio.current_time()
                    await run_scenario(scenario, address)
                    figures["seconds"] = round(trio.current_time() - began, 1)
    return REPORT.figures
