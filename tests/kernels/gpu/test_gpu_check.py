import subprocess
import sys

from tests.support.processes import ROOT

# What a bare GPU machine lacks. A None in sys.modules makes the import fail.
ABSENT = ["numba", "llguidance", "psutil", "quart", "hypercorn", "cattrs", "prometheus_client"]


def test_gpu_check_runs_without_the_servers_packages():
    program = f"import sys; sys.modules |= dict.fromkeys({ABSENT}); import tests.gpu_check.__main__"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "nothing is held" in done.stdout
