import pytest
from click.testing import CliRunner

from triolet.server.cli.main import main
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
        ("--enable_prefix_caching", "always on"),
        ("--model-format=awq", "not needed"),
        ("-pp 2", "use --tensor-parallel-size"),
        ("--dtype half", "write float16"),
        ("-q awq", "recognised from its config"),
        ("--max-num-seqs 0", "--max-num-seqs must be"),
    ],
)
def test_a_flag_that_we_lack_says_what_to_do(flags, message):
    result = CliRunner().invoke(main, ["serve", "m", *flags.split()])
    assert result.exit_code == 2
    assert message in result.output
