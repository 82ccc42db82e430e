import pytest
from transformers import AutoTokenizer

import triolet
from tests.support.checkpoints import REAL_MODEL
from tests.support.oracle import assert_matches_reference, assert_same_bits, load_reference

pytestmark = pytest.mark.real_model

TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the "
    "weather in a ledger. In 1894 a storm broke the upper window, and for three nights he held a "
    "blanket over the gap. Ships that passed reported a steady light. When the inspector came in "
    "spring, he found 212 pages of wind, fog and rain, and not one word about the window."
)


# The reply to 47 tokens has a tie to within 0.003, which only float32 is sure to resolve.
@pytest.mark.parametrize(("options", "middle"), [({}, 49), ({"dtype": "float32"}, 47)], ids=str)
async def test_it_matches_transformers_across_block_and_chunk_boundaries(options, middle):
    tokens = AutoTokenizer.from_pretrained(REAL_MODEL).encode(TEXT)
    prompts = [tokens[:length] for length in (1, 15, 16, 17, middle, len(tokens))]
    sizes = {"max_num_batched_tokens": 23, "kv_cache_tokens": 8192}
    async with triolet.open_engine(REAL_MODEL, **sizes | options) as engine:
        worst = await assert_matches_reference(engine, load_reference(REAL_MODEL), prompts, 20)
    print(f"largest difference in a logprob: {worst:.5f}")


async def test_company_changes_no_bit():
    await assert_same_bits(REAL_MODEL, vocab_size=30_000)
