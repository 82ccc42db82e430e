import re
import shlex

import pytest
from click.testing import CliRunner

from tests.support.processes import ROOT
from triolet.server.cli.main import main
from triolet.server.cli.models import models_from
from triolet.server.cli.other_flags import NOT_NEEDED, UNSUPPORTED
from triolet.server.cli.serve import serve
from triolet.server.cli.spellings import ADVICE, SPELLINGS

OURS = {name for parameter in serve.params for name in parameter.opts}


def test_another_servers_spellings_reach_our_options():
    words = "m --server-name 0.0.0.0 --server-port=9 --model-name --tp --session_len 64 -tp 2"
    given = serve.make_context("serve", words.split()).params
    assert (given["host"], given["port"], given["served_model_name"]) == ("0.0.0.0", 9, "--tp")
    assert (given["max_model_len"], given["tensor_parallel_size"]) == (64, 2)
    assert set(SPELLINGS.values()) <= OURS | ADVICE.keys()
    assert not OURS & (SPELLINGS.keys() | ADVICE.keys())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cache-max-entry-count 0.5", "use --gpu-memory-utilization"),
        ("-pp 2", "use --tensor-parallel-size"),
        ("-q fp8", "recognised from its config"),
        ("--kv-cache-dtype fp8_e5m2", "write fp8"),
        ("--scheduling-policy fcfs", "fcfs is not supported: a request's priority always counts"),
        ("--distributed-executor-backend=ray", "use torchrun"),
        ('--structured-outputs-config {"reasoning_parser":"x"}', "use --reasoning-parser"),
        ("--speculative-config.method ngram", "use --speculative-model"),
        ("--block-size 32", "a block is 16 tokens"),
        ("-c 8192", "slots share it"),
        ("-ngl 20", "--device cpu"),
        ("-fa off", "use --kernels"),
        ("-a one,two", "takes one name"),
        ("--swap-space", "requires a value"),
        ("--swap-space --port 1", "requires a value"),
        ("--enable-prefix-caching=false", "takes no value"),
        ("--enforce-eager=false", "does not take a value"),
        ("--model other", "cannot stand beside another model"),
        ("--max-num-seqs 0", "--max-num-seqs must be"),
    ],
)
def test_a_flag_that_we_lack_says_what_to_do(flags, message):
    result = CliRunner().invoke(main, ["serve", "m", *flags.split()])
    assert result.exit_code == 2
    assert message in result.output


def parsed(command, line):
    return main.commands[command].make_context(command, shlex.split(line)).params


COMMANDS = {"serve": "", "chat": "", "run-batch": f"-i {__file__} -oout"}


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_that_are_not_needed_get_a_warning_each_and_change_nothing(command, capsys):
    needless = [
        *("--enable_prefix_caching", "--swap-space 4", "--model-format=awq", "-q awq", "--jinja"),
        *("--scheduling-policy priority", "-ngl -1", "-fa on", "--max-lora-rank 64", "-pp 1"),
        *('--structured-outputs-config \'{"backend": "xgrammar"}\'', "--flash-attn"),
    ]
    plain = parsed(command, f"m {COMMANDS[command]}")
    assert parsed(command, f"{' '.join(needless)} m {COMMANDS[command]}") == plain
    warned = re.findall(r"Warning: (\S+) .*is not needed: ", capsys.readouterr().err)
    assert warned == [re.split("[ =]", each)[0] for each in needless]


@pytest.mark.parametrize("command", COMMANDS)
def test_all_that_are_unsupported_or_unknown_are_reported_at_once(command):
    words = "m --tokenizer t --max-modle-len 9 --jinja --hf-token secret -t 4 --nonsense -1"
    result = CliRunner().invoke(main, [command, *words.split()])
    assert result.exit_code == 2
    assert [line.split(":")[0] for line in result.output.partition("Error: ")[2].splitlines()] == [
        "--tokenizer is not supported",
        "No such option",
        "--hf-token is not supported",
        "-t 4 is not supported",
        "No such option",
    ]
    assert "--max-modle-len. Did you mean --max-model-len?" in result.output
    assert "secret" not in result.output


def test_quoted_models_are_treated_alike(capsys):
    result = CliRunner().invoke(main, ["serve", "a --seed 1", "b --nonsense", "--ssl"])
    assert all(flag in result.output for flag in ("--seed is", "--nonsense", "--ssl is"))
    given = parsed("serve", "a 'b --swap-space 4 --trust-remote-code -np 2'")
    models = models_from(given.pop("model"), given)
    assert [(name, options.max_num_seqs) for name, options in models] == [("a", None), ("b", 2)]
    assert capsys.readouterr().err.count("Warning") == 2


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model m --served-model-name a b", "m --served-model-name a b"),
        ("--model=m --dtype half", "m --dtype float16"),
        ("m --kv-cache-dtype=fp8_e4m3", "m --kv-cache-dtype fp8"),
        ("--swap-space 4 --served-model-name a m", "m --served-model-name a"),
        ("-m m -np 4 -md d -a x", "m --max-num-seqs 4 --speculative-model d --served-model-name x"),
        ("-hf o/r", "o/r:Q4_K_M"),
        ("-hf o/r:Q8_0", "o/r:Q8_0"),
    ],
)
def test_two_ways_to_say_the_same(theirs, ours):
    assert parsed("serve", theirs) == parsed("serve", ours)


def test_a_commands_own_flag_wins_and_a_value_is_never_a_flag():
    given = parsed("chat", "m --seed 1 --temp 0.5 -n 9 --system-prompt --jinja --stop -q")
    assert (given["seed"], given["temperature"], given["max_tokens"]) == (1, 0.5, 9)
    assert (given["system_prompt"], given["stop"]) == ("--jinja", ("-q",))
    assert parsed("serve", "-- --jinja")["model"] == ("--jinja",)


def test_the_manual_lists_every_flag():
    listed = set(re.findall(r"`(--?[-\w]+)", (ROOT / "docs/moving.md").read_text()))
    entries = " ".join([*NOT_NEEDED.values(), *UNSUPPORTED.values()]).split()
    known = {re.split("[=.]", entry)[0] for entry in entries} | SPELLINGS.keys()
    assert known - listed == set()
