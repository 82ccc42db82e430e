"""`--config`, and flags that take several values."""

import json

import click
import pytest
from click.testing import CliRunner

from tests.support.processes import ROOT
from triolet.server.api.options import ApiOptions
from triolet.server.cli import serve as serve_module
from triolet.server.cli.flags import options_from
from triolet.server.cli.main import main
from triolet.server.cli.models import models_from


@pytest.fixture(autouse=True)
def nothing_starts(monkeypatch, tmp_path):
    monkeypatch.setattr(serve_module, "start_logging", lambda *_, **__: pytest.fail("it started"))
    monkeypatch.chdir(tmp_path)


def with_files(words, texts):
    for index, text in enumerate(texts):
        with open(f"{index}.yaml", "wb") as file:
            file.write(text if isinstance(text, bytes) else text.encode())
    return [*words.split(), *(f"--config={index}.yaml" for index in range(len(texts)))]


def parsed(words, *texts):
    flags = serve_module.serve.make_context("serve", with_files(words, texts)).params
    return flags, models_from(flags["model"], flags)


def refusal(words, *texts):
    result = CliRunner().invoke(main, ["serve", *with_files(words, texts)])
    assert result.exit_code == 2, result.output
    return result.output


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        ("m --api-key one", "one"),
        ("--api-key one org/m", "one"),
        ("m --api-key one --api-key=t/o", ("one", "t/o")),
        ("--api-key one --api_key two m", ("one", "two")),
        ("m --api-keys one two --port 1 --api-key three", ("one", "two", "three")),
    ],
)
def test_no_key_is_dropped(words, keys):
    flags, models = parsed(words)
    assert (flags["api_key"], len(models)) == (keys, 1)
    assert "one" not in repr(options_from(ApiOptions, flags)).replace("None", "")


@pytest.mark.parametrize(
    "words",
    [
        "--api-key one sesame m",
        "--api-key one sesame --port 1 m",
        "m --api-key sesame org/other",
        "m --api-key=one sesame",
        "m --api-key one --api-key sesame\N{SNOWMAN}",
    ],
)
def test_a_key_is_never_taken_for_a_model_nor_shown(words):
    output = refusal(words)
    assert "--api-key" in output
    assert "sesame" not in output


def test_other_flags_with_several_values_lose_none():
    _, [(_, options)] = parsed(
        "m --served-model-name a b --served-model-name c --allowed-media-domains x,y z "
        '--allowed-media-domains w --mm-processor-kwargs {"a":1} --mm-processor-kwargs {"b":2}'
    )
    assert options.names_of("m") == ("a", "b", "c")
    assert options.media_hosts == {"x", "y", "z", "w"}
    assert options.processor_settings == {"a": 1, "b": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_read_as_they_were_typed(encoding):
    text = """
        model: 1.10
        server_port: 9000
        api-key: [0123, 1e3, no]
        served-model-name: 007
        speculative: off
        enforce-eager: yes
        no-deterministic: false
        quantization: null
        lora-modules: [a=b, {name: 7, path: c}, {d: e}]
        override-generation-config: {min_p: 1e-2, top_p: .5, top_k: ~}
        default-chat-template-kwargs: {enable_thinking: False, day: 2025-01-02, n: "1", 2: [3]}
    """
    flags, [(name, options)] = parsed("", text.replace("\n", "\r\n").encode(encoding))
    assert (name, flags["port"], flags["api_key"]) == ("1.10", 9000, ("0123", "1e3", "no"))
    assert (options.names_of(name), options.speculative) == (("007",), "off")
    assert (options.enforce_eager, options.deterministic, options.quantization) == (1, 1, None)
    assert options.lora_modules == (("a", "b"), ("7", "c"), ("d", "e"))
    assert options.generation_overrides.sampling == {"min_p": 0.01, "top_p": 0.5, "top_k": None}
    kwargs = {"enable_thinking": False, "day": "2025-01-02", "n": "1", "2": [3]}
    assert options.template_defaults == kwargs


TEMPLATE = "{{ 'a' }} --b \"c\"\n" * 500
MODELS = f"""
api-key: [old, older]
max-num-seqs: 2
enforce-eager: true
models:
  - &first
    model: my folder
    max-num-seqs: 3
    max-model-len: 100
  - <<: *first
    model: b
    chat-template: "{TEMPLATE.replace('"', chr(92) + '"').replace(chr(10), chr(92) + "n")}"
  - c
"""


def sizes(models):
    return [(name, each.max_num_seqs, each.max_model_len) for name, each in models]


def test_a_models_own_settings_beat_the_files_and_the_command_line_beats_both():
    _, models = parsed("", MODELS)
    assert sizes(models) == [("my folder", 3, 100), ("b", 3, 100), ("c", 2, None)]
    assert models[1][1].chat_template == TEMPLATE
    words = "--max_num_seqs 4 --session-len=50 --no-enforce-eager --api-key new newer"
    flags, models = parsed(words, MODELS)
    assert sizes(models) == [("my folder", 4, 50), ("b", 4, 100), ("c", 4, None)]
    assert (flags["api_key"], flags["enforce_eager"]) == (("new", "newer"), False)
    assert sizes(parsed("d b", MODELS)[1]) == [("d", 2, None), ("b", 3, 100)]


def test_a_template_and_a_key_may_hold_a_dollar():
    text = "api-key: a$B\nchat_template: 'Write ${name} {{ x }}'"
    flags, [(_, options)] = parsed("m", text)
    assert (flags["api_key"], options.chat_template) == ("a$B", "Write ${name} {{ x }}")


def test_a_model_that_is_quoted_with_flags_keeps_the_files_other_settings():
    text = "models:\n- {model: a b, served-model-name: old, max-model-len: 100, max-num-seqs: 3}"
    words = ["c --max-num-seqs 5", "'a b' --served_model_name new newer --max-num-seqs=4"]
    flags = serve_module.serve.make_context("serve", words + with_files("", [text])).params
    models = models_from(flags["model"], flags)
    assert sizes(models) == [("c", 5, None), ("a b", 4, 100)]
    assert models[1][1].names_of("a b") == ("new", "newer")


def test_a_later_file_wins():
    flags, models = parsed("", MODELS, "# nothing", "api_key: new")
    assert (flags["api_key"], len(models)) == ("new", 3)


def test_a_file_for_vllm_gets_the_same_warnings_as_its_flags(capsys):
    text = "model: m\ndtype: half\ntrust-remote-code: true\nswap_space: 4\nlog-format: json"
    flags, [(name, options)] = parsed("--api-key one two", text)
    assert (name, options.dtype, flags["api_key"]) == ("m", "float16", ("one", "two"))
    said = [json.loads(line)["message"] for line in capsys.readouterr().err.splitlines()]
    assert [each.split()[1] for each in said] == ["--trust-remote-code", "--swap-space"]


def test_the_example():
    _, models = parsed(f"--config {ROOT / 'deploy/triolet.yaml'}")
    assert [each.names_of(name) for name, each in models] == [("chat", "smol"), ("embed",)]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nprot: 1", "0.yaml, line 2: there is no setting named prot"),
        ("max-model-length: 1", "did you mean max-model-len?"),
        ("port: 1\nport: 2", "0.yaml, line 2: port is given twice"),
        ("port: 1\nserver_port: 2", "line 2: server_port repeats port"),
        ("enforce-eager: true\nno-enforce-eager: true", "line 2: no-enforce-eager repeats"),
        ("\nport: x", "0.yaml, line 2 sets port"),
        ("port: 70000", "0.yaml, line 1 sets port"),
        ("port: [1]", "line 1: port takes a single value here, not a list"),
        ("enforce-eager: 2", "line 1: enforce-eager must be true or false"),
        ("ssl-certfile:", "line 1: ssl-certfile has no value"),
        ("override-generation-config: [1]", "0.yaml, line 1 sets override-generation-config"),
        ("pipeline-parallel-size: 2", "use --tensor-parallel-size"),
        ("enable-prefix-caching: false", "cache_salt"),
        ("models:\n- model: m\n  max-num-seqs: 0", "0.yaml, line 3 sets max-num-seqs"),
        ("models:\n- model: m\n  port: 1", "line 3: port applies to the whole server"),
        ("models:\n- dtype: auto", "line 2: models must be a list"),
        ("model: m\nmodels: [m]", "not both"),
        ("config: 0.yaml", "cannot name another"),
        ("- port", "must have keys"),
        ("port: 1\n---\nport: 2", "line 2: this is not valid YAML"),
        (b"host: \xe9", "not text in UTF-8"),
        ("api-key: null", "api-key has no value"),
        ("api-key: #sesame", "api-key has no value"),
        ("api-key: []", "api-key has no keys"),
        ("api-key: ${KEY}", "not expanded"),
        ("api-key: sesame-${KEY}", "not expanded"),
        ("api-key: ${KEY:-$OTHER}", "not expanded"),
        ("api-key: $KEY_2", "not expanded"),
        ("ssl-certfile: ${HOME}/a.pem", "not expanded"),
        ("chat-template: ${FILE}", "not expanded"),
        ("api-key: open sesame", "0.yaml, line 1 sets api-key"),
        ("api-key: *sesame", "not valid YAML"),
        ("api-key: !sesame", "tags are not supported"),
        ("api-key: 'sesame", "not valid YAML"),
        ("{api-key:sesame}", "no setting named api-key..."),
        pytest.param(BOMB, "holds too much: over 1048576 characters", id="bomb"),
        pytest.param("a: &a [*a]", "an alias holds itself", id="loop"),
        pytest.param("#" * 2**21, "has more than", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_key_and_shows_no_secret(text, message):
    output = refusal("m", text)
    assert message in output
    assert "sesame" not in output


def test_a_model_and_the_file_are_needed():
    assert "absent.yaml cannot be read" in refusal("m --config absent.yaml")
    with pytest.raises(click.UsageError, match="MODEL"):
        parsed("", "port: 1")
