"""opweld as a user gets it: built, installed, and run away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.no_device

ROOT = Path(__file__).parents[1]

USE_WITHOUT_IMPORT = """
import sys
import torch

norm = torch.nn.RMSNorm(8)
torch.compile(norm, backend="opweld")
x = torch.randn(2, 8)
torch.testing.assert_close(torch.ops.opweld.rms_norm(x, norm.weight, 1e-6), torch.rms_norm(x, [8], norm.weight, 1e-6))

assert not torch.cuda.is_initialized()
assert "transformers" not in sys.modules
for name, module in list(sys.modules.items()):
    if name.startswith("opweld"):
        assert module.__file__.startswith(sys.argv[1]), module
"""


def run(*command, **keywords):
    process = subprocess.run([*map(str, command)], capture_output=True, text=True, **keywords)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the source with its links, which the build is free to litter."""
    copy = tmp_path / "source"
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, copy, symlinks=True, ignore=litter)


def wheel_built_through_sdist(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message=Source"]):
        run("git", *identity, *command, cwd=source)
    return f"git+{source.as_uri()}"


def modules_under(package):
    return {
        Path(folder, name).relative_to(package)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith((".py", ".typed"))
    }


@pytest.mark.parametrize("distribute", [wheel_built_through_sdist, pytest.param(git_url, marks=pytest.mark.slow)])
def test_installs_whole_and_runs_outside_the_checkout(distribute, source, tmp_path):
    target = tmp_path / "site"
    pip_options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    run(sys.executable, "-m", "pip", "install", *pip_options, distribute(source))
    shutil.rmtree(source)

    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {"opweld", "bin"}
    assert modules_under(target / "opweld") == modules_under(ROOT / "opweld")
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    run(sys.executable, "-c", USE_WITHOUT_IMPORT, target, **elsewhere)
    assert "rms_norm" in run(target / "bin" / "opweld", "ops", **elsewhere)
