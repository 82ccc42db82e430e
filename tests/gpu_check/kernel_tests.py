"""The test suite's comparisons of each Triton kernel with torch, in the type that it cannot run."""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from xml.etree import ElementTree


def run(rehearsal):
    # Without the project's pytest settings, which need plug-ins.
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "--rootdir=."]
    command += ["-p", "no:cacheprovider", "--import-mode=importlib", "--tb=short"]
    command += ["tests/kernels/test_against_plain.py", "-k"]
    command += ["triton and norm" if rehearsal else "triton-bfloat16 or (triton and alone)"]
    if not rehearsal and find_spec("xdist"):
        command.append("--numprocesses=4")
    with tempfile.NamedTemporaryFile(suffix=".xml") as file:
        status = subprocess.run([*command, f"--junitxml={file.name}"]).returncode
        cases = list(ElementTree.parse(file.name).iter("testcase"))
    failed = [case.get("name") for case in cases if case.findall("failure") + case.findall("error")]
    assert status == 0, f"pytest ended with status {status}; {len(failed)} failed: {failed}"
    return {"tests": len(cases)}
