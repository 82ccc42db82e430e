"""Checkpoints whose tokenizer does not load rightly as it stands."""

import json

import pytest
from huggingface_hub.utils import filter_repo_objects
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from triolet.model.checkpoint import hub, locate
from triolet.model.errors import LoadError
from triolet.model.options import ModelOptions
from triolet.server.text.tokenizer_files import load_tokenizer
from triolet.server.text.vocabulary import _BYTE_OF


def byte_level(first=(), size=0):
    names = [*first, *_BYTE_OF, "Ġb", "aB"]
    names += [f"filler{index}" for index in range(size - len(names))]
    vocabulary = {name: token for token, name in enumerate(names)}
    backend = Tokenizer(models.BPE(vocabulary, [("Ġ", "b"), ("a", "B")]))
    split = pre_tokenizers.Split(Regex(r" ?\p{L}+"), "isolated")
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, spell])
    backend.decoder = decoders.ByteLevel()
    return backend


def loaded(folder, backend, model_type="llama", named="PreTrainedTokenizerFast"):
    backend.save(str(folder / "tokenizer.json"))
    config = {"model_type": model_type, "transformers_version": "4.43.0"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named}))
    return load_tokenizer(folder, None).backend_tokenizer


# Only older versions of transformers get the first wrong, and all get the second wrong.
@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "GemmaTokenizer"])
def test_a_class_that_garbles_the_vocabulary_gives_way_to_the_file(tmp_path, named, caplog):
    saved, text = byte_level(), "Hello big world"
    ours = loaded(tmp_path, saved, named=named)
    assert ours.encode(text, add_special_tokens=False).ids == saved.encode(text).ids
    assert ours.decode(saved.encode(text).ids) == text
    assert "may be garbled" not in caplog.text


def test_a_tokenizer_that_changes_text_is_warned_of(tmp_path, caplog):
    backend = byte_level()
    backend.normalizer = normalizers.Lowercase()
    loaded(tmp_path, backend)
    assert "turns 'Hello, big world!' into 'hello, big world!'" in caplog.text


@pytest.mark.parametrize(("fourth", "tokens"), [("[INST]", ["a", "B"]), ("other", ["aB"])])
def test_only_mistrals_own_vocabulary_gets_its_pattern(tmp_path, fourth, tokens):
    backend = byte_level(["<unk>", "<s>", "</s>", fourth], size=100_001)
    assert loaded(tmp_path, backend, "mistral").encode("aB").tokens == tokens


def test_further_templates_are_downloaded(monkeypatch, tmp_path):
    wanted = ["config.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
    files, fetched = [*wanted, "onnx/tokenizer.json", "original/tokenizer.model"], []

    def download(name, allow_patterns, ignore_patterns=None, dry_run=False, **_):
        if dry_run:
            return []
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        fetched.extend(filter_repo_objects(files, **patterns))
        return tmp_path

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(LoadError, match=r"config\.json"):
        locate.find_checkpoint("some/model", ModelOptions())
    assert set(fetched) == set(wanted)
