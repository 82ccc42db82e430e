"""GGUF files, from their names to their replies."""

import logging
import re
import shutil
import struct

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import triolet
from tests.model.test_loading import refusal
from tests.support import oracle
from tests.support.checkpoints import save_tiny
from tests.support.gguf_files import write_gguf
from tests.support.hub import NAME, serve_hub
from tests.support.tokenizer import EOS, VOCAB_SIZE
from triolet.model.checkpoint import gguf_search
from triolet.model.checkpoint import hub as hub_module
from triolet.model.checkpoint.gguf.header import read_header
from triolet.model.checkpoint.locate import find_checkpoint
from triolet.model.errors import LoadError
from triolet.model.options import ModelOptions

PROMPTS = oracle.random_prompts([3, 21])
TOKENS = [chr(ord("!") + index) for index in range(VOCAB_SIZE - 1)] + ["!!"]
METADATA = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.merges": ["! !"],
    "tokenizer.chat_template": "#{{ messages[0].content }}",
    "general.sampling.top_k": 7,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny(folder, intermediate_size=256)
    return folder


@pytest.fixture(scope="module")
def file(folder, tmp_path_factory):
    return write_gguf(folder, tmp_path_factory.mktemp("gguf") / "m.gguf", Type.Q5_1, METADATA)


def rounded_reference(folder, kind):
    reference = oracle.load_reference(folder)
    for each in reference.parameters():
        if each.ndim == 2 and each.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            stored = gguf.quantize(each.detach().numpy(), kind)
            each.data = torch.tensor(gguf.dequantize(stored, kind))
    return reference


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Type.F16, {}),
        (Type.BF16, {}),
        (Type.F32, {"model_impl": "transformers"}),
        (Type.Q8_0, {"kernels": "torch"}),
        (Type.Q5_1, oracle.INTERPRETER),
        (Type.Q4_0, {"kernels": "torch", "tensor_parallel_size": 2}),
    ],
)
async def test_a_file_matches_transformers_on_its_values(
    folder, tmp_path, quick_start, kind, options
):
    path = write_gguf(folder, tmp_path / "blob", kind, METADATA)
    async with triolet.open_engine(path, **options) as engine:
        await oracle.assert_matches_reference(engine, rounded_reference(folder, kind), PROMPTS, 2)


async def test_another_type_is_widened_with_a_warning(folder, tmp_path, caplog):
    path = write_gguf(folder, tmp_path / "m.gguf", Type.TQ2_0, METADATA)
    with caplog.at_level(logging.WARNING, "triolet"):
        async with triolet.open_engine(path) as engine:
            reference = rounded_reference(folder, Type.TQ2_0)
            await oracle.assert_matches_reference(engine, reference, PROMPTS, 3)
    assert caplog.text.count("TQ2_0 are widened") == 1


async def test_the_same_bits_in_any_company(file):
    await oracle.assert_same_bits(file)


async def test_the_template_and_defaults_come_from_the_file(file):
    defaults = find_checkpoint(str(file), ModelOptions()).defaults(None)
    assert (defaults.end_tokens, defaults.sampling) == ({EOS}, {"top_k": 7})
    greedy = oracle.scored_greedy(2)
    async with triolet.open_engine(file.parent) as engine:
        chat = await engine.complete(triolet.Chat([{"role": "user", "content": "$!!"}]), greedy)
        assert chat.logprobs == (await engine.complete([2, 3, VOCAB_SIZE - 1], greedy)).logprobs


def test_a_split_set_is_one_model(file, tmp_path):
    whole, writer = read_header(file), gguf.GGUFWriter(tmp_path / "m", "llama", split_max_tensors=9)
    for tensor in gguf.GGUFReader(file).tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    parts = sorted(tmp_path.iterdir())
    joined = read_header(parts[1]).tensors
    assert (joined.keys(), {each.path for each in joined.values()}) == (
        whole.tensors.keys(),
        {*parts},
    )
    for name, ours in joined.items():
        start = whole.tensors[name].offset
        expected = file.read_bytes()[start : start + ours.size]
        assert ours.path.read_bytes()[ours.offset : ours.offset + ours.size] == expected
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(LoadError, match="which an earlier file has"):
        read_header(parts[0])
    parts[2].unlink()
    with pytest.raises(LoadError, match=f"cannot read .*{parts[2].name}"):
        read_header(parts[0])


def patched(at, value):
    return lambda data: data[:at] + struct.pack("<Q", value) + data[at + 8 :]


def overlapping(data):
    """Moves the last tensor to the start of the first."""
    name = max(re.finditer(rb"[\w.]+\.weight", data), key=re.Match.end)
    return patched(name.end() + 8 + 8 * data[name.end()], 0)(data)


DAMAGE = {
    "tensors overlap": overlapping,
    "the same name": lambda data: data.replace(b"blk.0.attn_k.", b"blk.0.attn_v."),
    "its tensors need": lambda data: data[:-100],
    "ends inside its header": lambda data: data[:10],
    "claims 1,152,921,504,606,846,976 tensors": patched(8, 2**60),
    "claims 1,000,000 keys": patched(16, 10**6),
    "claims 1,099,511,627,776 bytes of text": patched(24, 2**40),
    "version 2 or 3": lambda data: data[:4] + b"\0\0\0\3" + data[8:],
    "not a folder or a GGUF file": lambda data: b"",
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1",
}


@pytest.mark.parametrize("cause", DAMAGE)
async def test_a_damaged_file_gives_one_line(file, tmp_path, cause):
    (path := tmp_path / "m.gguf").write_bytes(DAMAGE[cause](file.read_bytes()))
    assert cause in await refusal(path)


async def test_flags_that_cannot_apply_are_refused(file):
    assert "quantized already" in await refusal(file, quantization="int8")
    assert "cannot apply to GGUF" in await refusal(file, mm_processor_kwargs={"size": 1})


async def test_of_several_files_only_the_named_one_is_downloaded(file, tmp_path, monkeypatch):
    (served := tmp_path / "served").mkdir()
    for name in ("m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m.BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf"):
        (served / name).write_bytes(file.read_bytes())
    assert "m-Q4_K_M.gguf, m-Q4_K_S.gguf, m.BF16.gguf, m.f16.gguf" in await refusal(served)
    with serve_hub(served, tmp_path / "cache", monkeypatch) as hub:
        assert "several GGUF files" in await refusal(NAME)
        assert "no GGUF file for Q4_K" in await refusal(f"{NAME}:Q4_K")
        for _ in range(2):
            assert find_checkpoint(f"{NAME}:F16", ModelOptions()).path.name == "m.f16.gguf"
        assert [name for name in hub.fetched if name.endswith(".gguf")] == ["m.f16.gguf"]
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert find_checkpoint(f"{NAME}:F16", ModelOptions()).path.name == "m.f16.gguf"


def test_a_repository_of_only_gguf_is_asked_once_for_its_small_files(file, tmp_path, monkeypatch):
    asked, download = [], hub_module.snapshot_download

    def recorded(name, **keywords):
        asked.append(keywords["allow_patterns"])
        return download(name, **keywords)

    monkeypatch.setattr(hub_module, "snapshot_download", recorded)
    with serve_hub(file.parent, tmp_path, monkeypatch):
        assert find_checkpoint(NAME, ModelOptions()).path.name == file.name
    assert sum("*.json" in patterns for patterns in asked) == 1


async def test_odd_names_on_the_hub(file, tmp_path, monkeypatch):
    (served := tmp_path / "served").mkdir()
    for name in ("[x]-Q8_0.gguf", "m.gguf", "big-m.gguf", "s-Q2_K-00001-of-99999.gguf"):
        (served / name).write_bytes(file.read_bytes())
    with serve_hub(served, tmp_path / "cache", monkeypatch) as hub:
        assert "00002-of-99999.gguf of" in await refusal(f"{NAME}:Q2_K")
        assert not any(name.endswith(".gguf") for name in hub.fetched)
        assert find_checkpoint(f"{NAME}:Q8_0", ModelOptions()).path.name == "[x]-Q8_0.gguf"
        assert find_checkpoint(f"{NAME}:m.gguf", ModelOptions()).path.name == "m.gguf"


async def test_a_repository_with_a_config_and_only_gguf_says_how_to_name_it(
    folder, tmp_path, monkeypatch
):
    served = shutil.copytree(folder, tmp_path / "served")
    (served / "model.safetensors").rename(served / "m.gguf")
    with serve_hub(served, tmp_path / "cache", monkeypatch):
        assert f"{NAME}:TYPE" in await refusal(NAME)


def test_what_macos_leaves_beside_a_file_is_no_model(file, tmp_path):
    (tmp_path / "._m.gguf").touch()
    assert gguf_search.in_folder(shutil.copy(file, tmp_path / "m.gguf").parent).name == "m.gguf"


def test_a_dummy_needs_no_index(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    assert find_checkpoint(str(tmp_path), ModelOptions(load_format="dummy")).gguf is None


@pytest.mark.parametrize("none", [-1, 2**32 - 1])
def test_a_padding_token_may_be_none(folder, tmp_path, none):
    metadata = METADATA | {"tokenizer.ggml.padding_token_id": none}
    path = write_gguf(folder, tmp_path / "m.gguf", metadata=metadata)
    assert find_checkpoint(str(path), ModelOptions()).gguf.tokenizer().pad_token is None


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("split.count", [2, 2], "split.count is no integer"),
        ("general.sampling.temp", "hot", "temperature"),
        ("general.sampling.top_k", [1], "top_k"),
    ],
)
async def test_a_key_of_the_wrong_type_gives_one_line(folder, tmp_path, key, value, cause):
    path = write_gguf(folder, tmp_path / "m.gguf", metadata=METADATA | {key: value})
    assert cause in await refusal(path)
