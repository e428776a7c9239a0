from functools import partial

import pytest
import torch

from opweld.benchmarks import host_time
from opweld.benchmarks.baselines import lineup_of
from opweld.custom_ops.cases import CASES

CPU = torch.device("cpu")
SMALLER = {"softmax": {"rows": 3, "width": 50}, "embedding": {"rows": 50, "width": 8}, "nms_padded": {"count": 200}}


@pytest.mark.parametrize("name", ["add", "activation", "transpose", "sum", "dot", *SMALLER])
def test_baselines_do_the_same_work(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    for family in ("elementwise", "reduction"):
        monkeypatch.setattr(f"opweld.custom_ops.primitives.{family}.cases.GIBIBYTE", (4, 16))
    for workload, make in CASES[name].workloads.items():
        torch.compiler.reset()
        arguments = make(CPU, **SMALLER.get(name, {}))
        ours, *baselines = (entrant(arguments)(**arguments) for entrant in lineup_of(name, workload).values())
        torch.testing.assert_close(baselines, [ours] * max(len(baselines), 1))


def test_host_time_has_a_line_for_each_contender(monkeypatch):
    monkeypatch.setattr(host_time, "CALLS", 2)
    monkeypatch.setattr(host_time, "lineup_of", lambda *names: {"ATen": lineup_of(*names)["ATen"]})
    lines = host_time.report(CPU, rounds=1).splitlines()[2:]
    assert [line.split("|")[1].strip() for line in lines] == ["opweld", "ATen"]
