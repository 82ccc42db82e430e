"""Real networks as drafts: they change no bit, and one that cannot serve is refused."""

import attrs
import pytest
from gguf import GGMLQuantizationType, TokenType

import triolet
from tests.support.checkpoints import REAL_MODEL, save_tiny
from tests.support.fake import assert_idle
from tests.support.families import save_family
from tests.support.gguf_files import write_gguf
from tests.support.oracle import complete_together, random_prompts
from tests.support.tokenizer import EOS, TURN, VOCAB_SIZE, byte_tokenizer
from triolet.model.drafting.draft_model import DraftModel
from triolet.model.drafting.step_times import StepTimes
from triolet.model.runtime import backends

EXTRAS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
    {"temperature": 1, "logit_bias": {VOCAB_SIZE - 1: 2}, "allowed_token_ids": [*range(9, 99)]},
    {"temperature": 0.5, "structured_outputs": {"regex": "([a-f]{3} and then ){9}"}},
]
SAMPLINGS = [triolet.Sampling(max_tokens=60, seed=1, logprobs=2, **each) for each in EXTRAS]


@pytest.fixture
def free_rows(monkeypatch):
    """Tiny models' times are noise, and would decide how much of this is tested."""
    monkeypatch.setattr(StepTimes, "from_rows", lambda _, rows, more: [1.0] * (more + 1))
    monkeypatch.setattr(DraftModel, "pass_seconds", property(lambda _: 1e-4))


async def replies_of(model, **options):
    async with triolet.open_engine(model, device="cpu", **options) as engine:
        replies = await complete_together(engine, random_prompts([40, 3, 17, 70]), SAMPLINGS)
        assert_idle(engine)
        return [(reply.token_ids, reply.logprobs) for reply in replies], engine.statistics()


@pytest.mark.parametrize(
    ("served", "draft", "options", "least_share"),
    [
        ("llama3", None, {"speculative_quantization": "none", "kv_cache_tokens": 160}, 0.25),
        ("gemma3", None, {"is_padded": True}, 0.1),
        ("llama3", {"vocab_size": VOCAB_SIZE + 64, "max_position_embeddings": 64}, {}, 0),
        ("llama3", {"vocab_size": VOCAB_SIZE - 1}, {"tensor_parallel_size": 2}, 0),
    ],
    ids=["itself", "windows and overlap", "a short context", "ranks"],
)
async def test_no_bit_changes(
    served, draft, options, least_share, tmp_path, free_rows, monkeypatch
):
    model, options = save_family(tmp_path / "served", served), dict(options)
    if options.pop("is_padded", False):
        defaults = attrs.evolve(backends.GPU_DEFAULTS, sequences=8, batched_tokens=64)
        monkeypatch.setattr(backends, "CPU_DEFAULTS", defaults)
    plain, _ = await replies_of(model, speculative="off", **options)
    own = save_tiny(tmp_path / "draft", **draft) if draft else model
    drafted, now = await replies_of(model, speculative_model=own, **options)
    assert drafted == plain
    assert now.accepted_draft_tokens > least_share * now.generated_tokens
    assert now.draft_tokens > now.generated_tokens / 4


async def test_a_gguf_files_padding_is_not_another_tokenizer(tiny_model, tmp_path, free_rows):
    """llama.cpp's converter spells the ids that the tokenizer lacks, as for every Qwen."""
    tokens = byte_tokenizer().convert_ids_to_tokens(range(TURN + 1))
    tokens += [f"[PAD{token}]" for token in range(len(tokens), VOCAB_SIZE)]
    kinds = [TokenType.NORMAL] * EOS + [TokenType.CONTROL] * 2
    kinds += [TokenType.UNUSED] * (VOCAB_SIZE - len(kinds))
    own = {"model": "gpt2", "tokens": tokens, "token_type": [*map(int, kinds)], "merges": ["a b"]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    file = write_gguf(tiny_model, tmp_path / "m.gguf", GGMLQuantizationType.Q8_0, metadata)
    plain, _ = await replies_of(tiny_model, speculative="off")
    drafted, now = await replies_of(tiny_model, speculative_model=file)
    assert drafted == plain
    assert now.accepted_draft_tokens > now.generated_tokens / 4


@pytest.mark.real_model
async def test_another_tokenizer_is_refused_by_name(tiny_model):
    cause = f"draft model {REAL_MODEL}: it has another tokenizer: token 0 is '<.endoftext.>'"
    with pytest.raises(triolet.LoadError, match=cause):
        async with triolet.open_engine(tiny_model, speculative_model=REAL_MODEL):
            pass


async def test_what_cannot_draft_is_refused(tiny_model, tmp_path):
    hybrid = save_family(tmp_path, "qwen3_5")
    for served, draft, cause in [
        (tiny_model, hybrid, "the draft model .* recurrent state"),
        (hybrid, tiny_model, "cannot apply: .* recurrent state"),
        (tiny_model, "./nowhere", "the draft model ./nowhere: "),
    ]:
        with pytest.raises(triolet.LoadError, match=cause):
            async with triolet.open_engine(served, speculative_model=draft):
                pass
    with pytest.raises(ValueError, match="speculative is off"):
        async with triolet.open_engine("m", speculative_model="d", speculative="off"):
            pass
