"""Models that read images, against transformers: tiny ones of each family, and SmolVLM."""

import json

import attrs
import pytest
import torch
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import triolet
from tests.support.fake import assert_idle
from tests.support.families import edit_tensors
from tests.support.images import (
    READERS,
    SMOLVLM,
    asking,
    picture,
    processor_of,
    save_reader,
    with_images,
)
from tests.support.oracle import INTERPRETER, TOLERANCE, complete_together, load_reference, prepare
from triolet.model.checkpoint.locate import find_checkpoint
from triolet.model.options import ModelOptions
from triolet.model.runtime import backends, warmup
from triolet.server.engine.pacing import Pacer

WIDE, TALL, OTHER = picture(0), picture(1, 30, 70), picture(2)
GREEDY = triolet.Sampling(max_tokens=6, temperature=0, ignore_eos=True, logprobs=3)


async def assert_matches(engine, reference, messages, tolerance=TOLERANCE, sampling=GREEDY):
    """Returns the prompt's tokens."""
    prompt = list((await prepare(engine, messages, sampling)).jobs[0].prompt)
    reply = await engine.complete(messages, sampling)
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + list(reply.token_ids[:-1])])).logits
    best = logits[0, len(prompt) - 1 :].log_softmax(dim=1).topk(3)
    assert list(reply.token_ids) == best.indices[:, 0].tolist()
    ours = torch.tensor([[other.logprob for other in entry.top] for entry in reply.logprobs])
    print(f"largest difference: {(ours - best.values).abs().max():.1e}")
    torch.testing.assert_close(ours, best.values, atol=tolerance, rtol=0)
    return prompt


async def check_family(folder, name, images, **options):
    reference = with_images(load_reference(folder), processor_of(folder, name), images)
    async with triolet.open_engine(folder, **{"dtype": "float32"} | options) as engine:
        await assert_matches(engine, reference, asking("A", images[0], "and", *images[1:]), 1e-3)
        assert_idle(engine)


@pytest.mark.parametrize("kernels", ["cpu", "torch"])
@pytest.mark.parametrize("name", READERS)
async def test_a_family(name, kernels, tmp_path):
    options = {"kernels": kernels, "max_num_batched_tokens": 13}
    await check_family(save_reader(tmp_path, name), name, [WIDE, TALL], **options)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
async def test_the_triton_kernels(name, tmp_path, quick_start, monkeypatch):
    monkeypatch.setattr(warmup, "warm_up", lambda *_: None)
    options = INTERPRETER | {"max_model_len": 128}
    await check_family(save_reader(tmp_path, name), name, [picture(0, 24, 16)], **options)


async def test_every_rank_gets_the_images_rows(tmp_path):
    folder = save_reader(tmp_path, "qwen3_vl")
    await check_family(folder, "qwen3_vl", [WIDE, TALL], tensor_parallel_size=2)


@pytest.mark.parametrize("loop", ["paced", "overlapped"])
@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_5"])
async def test_the_same_bits_in_pieces_in_company_and_after_preemption(
    name, loop, tmp_path, monkeypatch
):
    chats = [asking("See", *each) for each in ([WIDE], [OTHER], [WIDE, "and", TALL], [TALL, "?"])]
    sampling = attrs.evolve(GREEDY, max_tokens=150)
    monkeypatch.setattr("triolet.server.engine.pacing.FIRST_BUDGET", 10**6)
    async with triolet.open_engine(save_reader(tmp_path, name)) as engine:
        alone = [
            (await engine.complete(chat, attrs.evolve(sampling, cache_salt=str(index)))).logprobs
            for index, chat in enumerate(chats)
        ]
        tokens = max([len((await prepare(engine, c, sampling)).jobs[0].prompt) for c in chats])
    assert alone[0] != alone[1], "two pictures of one size got one answer"
    monkeypatch.setattr(Pacer, "observe", lambda *_: None)
    monkeypatch.setattr("triolet.server.engine.pacing.FIRST_BUDGET", 9)
    if loop == "overlapped":
        monkeypatch.setattr(backends, "CPU_DEFAULTS", backends.GPU_DEFAULTS)
    crowded = {"kv_cache_tokens": tokens + 170, "max_num_batched_tokens": 21}
    async with triolet.open_engine(tmp_path, **crowded) as engine:
        for _ in range(2):
            assert [
                r.logprobs for r in await complete_together(engine, chats * 2, sampling)
            ] == alone * 2
        assert engine.statistics().preemptions
        assert_idle(engine)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl"])
async def test_an_image_is_encoded_once_and_only_the_text_before_another_is_shared(name, tmp_path):
    opening = "The same words come first, for two blocks and more."
    async with triolet.open_engine(save_reader(tmp_path, name)) as engine:
        async with trio.open_nursery() as nursery:
            for question in "abc":
                nursery.start_soon(engine.complete, asking(opening, WIDE, question), GREEDY)
        request = await prepare(engine, asking(opening, WIDE), GREEDY)
        tiles = request.jobs[0].tiles
        again = await engine.complete(asking(opening, WIDE, "Another question"), GREEDY)
        assert again.usage.cached_tokens > tiles[-1].end - 16
        assert engine.statistics().encoded_tiles == len(tiles)
        other = await engine.complete(asking(opening, OTHER), GREEDY)
        assert other.usage.cached_tokens == tiles[0].start // 16 * 16 > 0
        await engine.complete(asking(opening, WIDE), attrs.evolve(GREEDY, cache_salt="private"))
        assert engine.statistics().encoded_tiles == 3 * len(tiles)


@pytest.mark.parametrize("name", READERS)
def test_an_images_size_foretells_its_tiles(name, tmp_path):
    tiler = find_checkpoint(str(save_reader(tmp_path, name)), ModelOptions()).tiler

    @settings(max_examples=60)
    @given(st.integers(1, 150), st.integers(1, 150))
    def check(width, height):
        try:
            planned = tiler.plan(width, height, str).grids
        except ValueError:
            assert max(width, height) > 60 * min(width, height)
            return
        tiles = tiler.cut(Image.new("RGB", (width, height)))
        assert [tile.shape for tile in tiles] == [(down * across, 48) for down, across in planned]

    check()


@pytest.mark.parametrize("own", [{}, {"min_pixels": 256, "max_pixels": 4096}])
@pytest.mark.parametrize(
    ("given", "bounds"),
    [
        ({"size": {"longest_edge": 1024}}, (256, 1024)),
        ({"size": {"shortest_edge": 4096}}, (4096, 4096)),
        ({"max_pixels": 256}, (256, 256)),
    ],
)
def test_either_bound_on_qwens_pixels_may_be_set_alone(own, given, bounds, tmp_path):
    path = save_reader(tmp_path, "qwen3_vl") / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    tiler = find_checkpoint(str(tmp_path), ModelOptions(mm_processor_kwargs=given)).tiler
    assert (tiler.processor.size["shortest_edge"], tiler.processor.size["longest_edge"]) == bounds
    for size in ((1, 1), (3, 2), (200, 1), (2000, 10)):
        ((down, across),) = tiler.plan(*size, str).grids
        assert len(tiler.cut(Image.new("RGB", size))[0]) == down * across <= tiler.most_patches


def drop_tower(folder):
    edit_tensors(folder, lambda stored: [stored.pop(n) for n in list(stored) if "vision" in n])


def pan_and_scan(folder):
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_pan_and_scan": True}))


@pytest.mark.parametrize(
    ("change", "cause"), [(drop_tower, "has no vision tower"), (pan_and_scan, "do_pan_and_scan")]
)
async def test_a_model_whose_images_cannot_be_read_still_serves_text(
    change, cause, tmp_path, caplog
):
    change(save_reader(tmp_path, "gemma3"))
    async with triolet.open_engine(tmp_path) as engine:
        assert cause in caplog.text
        assert (await engine.complete(asking("Hi"), GREEDY)).token_ids
        with pytest.raises(triolet.RequestError, match="reads no images"):
            await engine.complete(asking(WIDE), GREEDY)


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("sizes", "edge"), [([(300, 140)], 1024), ([(300, 140), (90, 200)], 512)], ids=["one", "two"]
)
async def test_smolvlm_on_an_image_of_three_tiles_and_on_two_of_one(sizes, edge):
    from transformers import AutoProcessor

    smaller = {"size": {"longest_edge": edge}}
    processor = AutoProcessor.from_pretrained(SMOLVLM, **smaller)
    model = load_reference(SMOLVLM, attn_implementation="sdpa")
    images = [picture(seed, *size) for seed, size in enumerate(sizes)]
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": "Colours?"}]
    chat = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    reference = with_images(model, processor.image_processor, images)
    async with triolet.open_engine(SMOLVLM, mm_processor_kwargs=smaller) as engine:
        prompt = await assert_matches(engine, reference, asking(*images, "Colours?"))
    assert prompt == processor(text=text, images=images)["input_ids"][0]
