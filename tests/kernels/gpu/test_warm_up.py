import json
import os
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
NARROW |= {"num_hidden_layers": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 32, "mlp_only_layers": [0]}


@pytest.mark.parametrize(
    "options",
    [{"max_num_batched_tokens": 8192}, {"enforce_eager": True, "quantization": "int8"}],
    ids=["graphs", "eager"],
)
def test_nothing_is_compiled_or_captured_after_warm_up_and_a_step_has_few_launches(
    tmp_path, options
):
    (tmp_path / "config.json").write_text(json.dumps(NARROW | EXPERTS | {"vocab_size": 320}))
    options = {"max_num_batched_tokens": 3000, "max_num_seqs": 100} | options
    command = [
        sys.executable,
        "-m",
        "tests.kernels.gpu.random_steps",
        tmp_path,
        json.dumps(options),
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert {"_attend", "_sample"} <= set(seen["warm_up"])
    assert seen["late"] == {"compiled": [], "captures": 0}
    if "enforce_eager" not in options:
        # Two copies, the tokens' patch, two graphs, and sampling with its upload.
        assert seen["most_launches"] <= 7
