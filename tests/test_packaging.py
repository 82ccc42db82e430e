"""What users install: every package and file, and a wheel and a git URL that serve elsewhere."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest
import yaml
from mypy.modulefinder import FindModuleCache, compute_search_paths
from mypy.options import Options

import triolet
from tests.support.completions import complete, status_of
from tests.support.http1 import open_http1
from tests.support.processes import ROOT, open_child

FOLDERS = ("server", "scheduler", "model", "kernels")


def test_the_list_of_packages_is_complete():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        path.parent.relative_to(ROOT) for name in FOLDERS for path in (ROOT / name).rglob("*.py")
    }
    assert set(listed) == {"triolet", *(".".join(["triolet", *path.parts]) for path in found)}
    assert not (ROOT / "kernels/__init__.py").exists()


def test_the_deployment_runs_this_version_and_outlasts_one_slow_probe():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert container["image"] == f"triolet:{version}"
    assert f"-t triolet:{version} " in (ROOT / "deploy/Dockerfile").read_text()
    for kind in ("startup", "readiness", "liveness"):
        assert container[f"{kind}Probe"]["timeoutSeconds"] >= 5
        assert container[f"{kind}Probe"]["failureThreshold"] >= 3


def test_every_public_name_exists():
    assert all(getattr(triolet, name).__module__.startswith("triolet.") for name in triolet.__all__)


def install(kind, folder):
    """Into a new environment that borrows this one's packages, but not its editable Triolet."""
    source = folder / "source"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    if kind == "git":
        git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
            subprocess.run([*git, *words], check=True)
        wanted = f"git+{source.as_uri()}"
    elif kind == "editable":
        wanted = f"--editable={source}"
    else:  # the wheel is built from the sdist, so this tries both
        subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
        (wanted,) = source.glob("dist/*.whl")
    venv.create(folder / "env")
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = "-q", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"
    subprocess.run([folder / "env/bin/python", "-m", "pip", "install", *flags, wanted], check=True)
    if kind != "editable":
        shutil.rmtree(source)
    return folder / "env/bin/triolet"


def test_mypy_finds_an_editable_install_which_shadows_nothing(tmp_path, monkeypatch):
    python = install("editable", tmp_path).with_name("python")
    next(tmp_path.glob("env/lib/*/site-packages/borrowed.pth")).unlink()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (options := Options()).python_executable = str(python)
    finder = FindModuleCache(compute_search_paths([], options, ""), None, options)
    for module in ("triolet.blocking", "triolet.server.serve", "triolet.kernels.interface"):
        assert str(finder.find_module(module)).startswith(str(tmp_path / "source")), module
    program = "import triolet; from importlib.util import find_spec; "
    program += f"print(triolet.__version__, *map(find_spec, {FOLDERS}))"
    said = subprocess.check_output([python, "-c", program], text=True)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert said.split() == [version, *["None"] * len(FOLDERS)]


@pytest.mark.parametrize("kind", ["wheel", "git"])
async def test_an_install_elsewhere_serves(kind, tiny_model, tmp_path):
    command, environment = install(kind, tmp_path), dict(os.environ)
    if kind == "git":  # with nowhere to keep compiled kernels, as on a read-only system
        environment["TRIOLET_CACHE_DIR"] = os.devnull
    async with (
        open_child(
            command, "serve", tiny_model, "--port", "0", cwd=tmp_path, env=environment
        ) as child,
        open_http1(await child.address()) as client,
    ):
        assert (await complete(client, "Hi", max_tokens=3)).finished
        assert await status_of(client, "/") == 200
        assert ("compile at every start" in child.output) == (kind == "git")
