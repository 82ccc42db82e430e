"""Several models on one command line."""

import click
import pytest

from triolet.server.cli.models import models_from
from triolet.server.cli.serve import serve


def parsed(*words):
    flags = serve.make_context("serve", list(words)).params
    return models_from(flags.pop("model"), flags)


def test_a_checkpoints_flags_go_to_the_first_model_and_the_rest_to_all():
    flags = "--quantization", "int4", "--max-num-seqs", "8"
    (_, first), (_, second), (name, third) = parsed("a", "b", "c --quantization int8", *flags)
    assert [each.quantization for each in (first, second, third)] == ["int4", None, "int8"]
    assert [each.max_num_seqs for each in (first, second, third)] == [8, 8, 8]
    assert name == "c"


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["a", "--served-model-name", "x", "y", "--port", "1"], [("x", "y")]),
        (["--served-model-name", "x", "a"], [("x",)]),
        (["--port", "1", "a", "--served-model-name", "x", "y"], [("x", "y")]),
        (["--enforce-eager", "a", "--model-name", "x", "y"], [("x", "y")]),
        (["--server_port", "1", "--served-model-name", "x", "a"], [("x",)]),
        (["a", "b --served-model-name y z"], [("a",), ("y", "z")]),
    ],
)
def test_names(words, names):
    assert [options.names_of(model) for model, options in parsed(*words)] == names


@pytest.mark.parametrize(
    "words",
    [
        ["a", "b", "--lora-modules", "x=p", "y=q=r"],
        ["--lora-modules", "x=p", "--lora_modules", "y=q=r", "a", "b"],
        ["--adapters", "x=p", '{"name": "y", "path": "q=r"}', "a", "b"],
    ],
)
def test_adapters_go_to_the_first_model(words):
    assert [each.lora_modules for _, each in parsed(*words)] == [(("x", "p"), ("y", "q=r")), ()]


def test_two_models_cannot_share_a_name():
    with pytest.raises(click.UsageError, match="two models are named 'a'"):
        parsed("a", "b --served-model-name a")
