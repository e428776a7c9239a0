"""Users' own ops and rewrites."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opweld
from opweld.extend import Decline, Rewrite, register_call
from opweld.graph_passes.rewrites import REWRITES

ROOT = Path(__file__).parents[1]
EXAMPLE = (ROOT / "examples" / "custom_rewrite.py").read_text("utf-8")

NEAR_MISSES = """
from custom_rewrite import *
from tests.graph_passes.harness import check

x = torch.randn(3, 500, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
check(lambda x: torch.square(x.relu()), x, fused={"squared_relu": 1})
check(lambda x: x.T.relu().pow(2), x, fused={"squared_relu": 1})
check(lambda x: x.relu() ** 3, x, fused={})
check(lambda x: ((kept := x.relu()) ** 2, kept), x, fused={}, declined="also used elsewhere")
"""
DIFFERENTIATE = """
from custom_rewrite import *

x = torch.ones(1, requires_grad=True)
torch.compile(lambda x: x.relu().square(), backend="opweld", options={"opweld.policy": "always"})(x).backward()
print(x.grad.item(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


def run(folder, example, script, **variables):
    (folder / "custom_rewrite.py").write_text(example, "utf-8")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"} | variables
    return subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=environment, text=True).split()


def test_the_examples_kernel_and_its_near_misses(tmp_path):
    run(tmp_path, EXAMPLE, NEAR_MISSES, TRITON_INTERPRET=str(int(not torch.cuda.is_available())))


@pytest.mark.no_device
@pytest.mark.slow
def test_an_edited_extension_is_not_served_from_the_cache(tmp_path):
    def gradient_and_cache_hits(slope):
        edited = EXAMPLE.replace("2 * call.x", f"{slope} * call.x")
        return run(tmp_path, edited, DIFFERENTIATE, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))

    assert [gradient_and_cache_hits(slope) for slope in (2, 3, 2)] == [["2.0", "0"], ["3.0", "0"], ["2.0", "1"]]


def decline(anchor, effects):
    raise Decline("it is only a test")


PROBE = Rewrite("probe", {"silu"}, decline)


@pytest.fixture
def _unregistered_afterwards():
    before = REWRITES.copy()
    yield
    REWRITES[:] = before
    torch.compiler.reset()


@pytest.mark.usefixtures("_unregistered_afterwards")
@pytest.mark.parametrize(("before", "seen"), [(None, 0), ("glu", 1)])
def test_the_order_decides_who_sees_a_site(before, seen, monkeypatch):
    monkeypatch.setenv("OPWELD_POLICY", "always")
    opweld.register_rewrite(PROBE, before=before)
    report = opweld.explain(lambda a, b: torch.nn.functional.silu(a) * b, torch.randn(4, 8), torch.randn(4, 8))
    assert (report.fused["glu"], report.matched["probe"]) == (1, seen)
    assert opweld.graph_passes.options.Options.parse(options={"opweld.disable": ["probe"]}).disabled == {"probe"}


@pytest.mark.parametrize(
    ("changes", "before", "message"),
    [
        ({"kind": "norm"}, None, "'norm' is taken"),
        ({}, "norms", "before is 'norms'"),
        ({"anchors": {"multiply"}}, None, "register_call"),
        ({"anchors": "mul"}, None, "must be a set"),
    ],
)
def test_a_rewrite_that_could_not_work_is_refused(changes, before, message):
    with pytest.raises(ValueError, match=message):
        opweld.register_rewrite(dataclasses.replace(PROBE, **changes), before=before)
    assert "probe" not in [rewrite.kind for rewrite in REWRITES]


def test_a_known_call_keeps_its_parameters():
    register_call("exp", "input")
    with pytest.raises(ValueError, match="exp is known already"):
        register_call("exp", "x")
