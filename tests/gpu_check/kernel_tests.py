"""The test suite's comparisons of each Triton kernel with torch, in the type that it cannot run."""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from xml.etree import ElementTree


def run(rehearsal):
    chosen = "triton and norm" if rehearsal else "triton-bfloat16 or (triton and alone)"
    return _pytest(["test_against_plain.py"], chosen, rehearsal)


def attention_variants(rehearsal):
    """Sinks, latents, deep heads and windows, each with every type of cache."""
    chosen = "test_attention and window" if rehearsal else "test_attention"
    return _pytest(["gpu/test_operations.py"], chosen, rehearsal)


def operations(rehearsal):
    """Gates, routing rules, recurrences, packed weights, adapters, and splitting work."""
    files = ["gpu/test_operations.py", "gpu/test_large_card.py", "test_matmul_forms.py"]
    files += ["test_encoder_kernels.py", "test_block_forms.py", "test_low_rank.py"]
    chosen = "(triton or split) and not test_attention"
    return _pytest(files, "overfill or distinct_experts" if rehearsal else chosen, rehearsal)


def _pytest(files, chosen, rehearsal):
    # Without the project's pytest settings, which need plug-ins.
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "--rootdir=."]
    command += ["-p", "no:cacheprovider", "--import-mode=importlib", "--tb=short"]
    command += [*(f"tests/kernels/{name}" for name in files), "-k", chosen]
    if not rehearsal and find_spec("xdist"):
        command.append("--numprocesses=4")
    with tempfile.NamedTemporaryFile(suffix=".xml") as file:
        status = subprocess.run([*command, f"--junitxml={file.name}"]).returncode
        cases = list(ElementTree.parse(file.name).iter("testcase"))
    failed = [case.get("name") for case in cases if case.findall("failure") + case.findall("error")]
    assert status == 0, f"pytest ended with status {status}; {len(failed)} failed: {failed}"
    return {"tests": len(cases)}
