import dataclasses
import functools
import itertools
import types
from unittest import mock

import pytest
import torch

from opweld.benchmarks import baselines, matmul_tiles
from opweld.benchmarks.baselines.entrants import OnOwnInputs, as_is
from opweld.benchmarks.harness import hardware, op_trials, timing
from opweld.benchmarks.harness.op_trials import input_sets, op_races
from opweld.benchmarks.reporting import results
from opweld.benchmarks.reporting.results import Machine
from opweld.cli import main
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.runtime.case import normal
from opweld.custom_ops.runtime.launch import Launch
from opweld.custom_ops.runtime.precision import dot_precision

CPU, MACHINE = torch.device("cpu"), Machine("CPU", {}, 1.0)
# The sizes of the real workloads, and what stands in for each.
SMALLER = {32768: 8, 4096: 32, 14336: 48, 8192: 16, 65536: 128, 2048: 32, 1536: 32, 768: 16}
# A cache's tensors depend on one another, so its workloads are made at a smaller size instead.
SHORTER = {"cache_attention": {"length": 100}, "kv_cache_append": {"tokens": 70}, "rope_cache_append": {"tokens": 70}}
SHORTER["paged_attention"] = {"sequences": [(1, 100)] * 2}
SHORTER["paged_mla"] = {"sequences": [(1, 100)] * 2, "prefix": 64, "heads": 2}


def shrunk(workload):
    """The workload's own keywords, dtypes and settings, at a size that a CPU gets through at once."""

    def shrink(value, device):
        if isinstance(value, tuple):
            return tuple(shrink(size, device) for size in value)
        if not isinstance(value, torch.Tensor):
            return SMALLER.get(value, value) if type(value) is int else value
        shape = shrink(tuple(value.shape), device)
        if value.is_floating_point():
            return normal(device, *shape, scale=0.5)
        return torch.randint(1, 2 if value.dim() == 1 else 128, shape).to(value.dtype)

    return lambda device: {name: shrink(value, device) for name, value in workload(torch.device("meta")).items()}


@pytest.fixture
def bench(local_workers, monkeypatch, tmp_path):
    for name, case in CASES.items():
        workloads = {
            key: functools.partial(workload, **SHORTER[name]) if name in SHORTER else shrunk(workload)
            for key, workload in case.workloads.items()
        }
        monkeypatch.setitem(CASES, name, dataclasses.replace(case, workloads=workloads))
    # Dynamo traces each baseline as it would for Inductor, whose C++ is no part of a benchmark on a GPU.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))

    def run(*arguments):
        path = tmp_path / "ops.json"
        status = main(["bench", "ops", *arguments, "--device=cpu", "--rounds=2", f"--json={path}"])
        return status, {row.name: row for row in results.load([path])}

    return run


@pytest.mark.parametrize(
    ("selector", "expected_baselines"),
    [
        ("rms_norm", {"ATen", "Inductor"}),
        ("layer_norm", {"ATen", "Inductor"}),
        ("add_rms_norm", {"Inductor"}),
        ("moe_sort", {"Inductor"}),
        ("group_gemm", {"grouped_mm"}),
        ("fused_moe:T1", {"grouped_mm"}),
        ("fused_moe_step", {"eager grouped_mm", "grouped_mm"}),
        *((f"fused_{name}:M1", {"cuBLAS", "Inductor"}) for name in ("linear", "qkv", "gate_up")),
        ("fused_gate_up:T128", {"cuBLAS and a kernel", "Inductor"}),
        ("matmul:gemm-8b-up", {"cuBLAS"}),
        ("cache_attention:1x4096", {"FlashAttention-2"}),
        ("cache_attention:*rk8v4", {"FlashAttention-2", "16-bit cache"}),
        ("paged_attention:decode-32x4096", {"cache_attention", "FlashAttention-2"}),
        ("paged_attention:mixed", {"varlen_attention, unpaged"}),
        ("kv_cache_append:*rk8v4", {"Inductor"}),
        ("rope_cache_append", {"Inductor"}),
        ("merge_attention_states", {"Inductor"}),
        ("flash_attention:dense-mask", {"SDPA"}),
        ("flash_attention:softcap:forward", {"FlexAttention"}),
        ("flash_attention:causal:forward", {"FlexAttention", "FlashAttention-2"}),
        ("flash_attention:causal:backward", {"FlashAttention-2"}),
    ],
)
def test_baselines_that_run_on_a_cpu_do_the_same_work(selector, expected_baselines, bench):
    _, rows = bench(selector)
    for row in rows.values():
        assert set(row.speedups(row.measurements[0])) >= expected_baselines
        assert all(baseline.difference < 0.03 and len(baseline.samples) == 2 for baseline in row.baselines)
        assert (row.bytes_moved is None) == row.name.endswith("with backward")
        assert row.errors, row.why_no_errors
        assert row.errors.ours == pytest.approx(row.errors.torch, rel=0.5)  # On a CPU both are the reference.


@pytest.mark.parametrize(
    ("op", "workload"),
    [
        ("quantized_linear", "nvfp4-M4"),
        ("quantized_gate_up", "fp8-T4"),
        ("quantized_qkv", "int4-M1"),
        ("quantized_moe", "mxfp4-T1"),
        ("marlin_w4a16", "M1"),
        ("marlin_w8a16", "M1"),
    ],
)
def test_baselines_of_quantized_ops_do_the_same_work(op, workload, monkeypatch):
    sizes = {"INPUTS": 128, "OUTPUTS": 64, "KEYS": 32, "SWIGLU_INPUTS": 64, "SWIGLU_OUTPUTS": 32}
    for family in ("gemm.quantized", "gemm.marlin", "moe.experts"):
        for name, size in (sizes | {"EXPERTS": 8, "HIDDEN": 64, "WIDTH": 32}).items():
            monkeypatch.setattr(f"opweld.custom_ops.{family}.cases.{name}", size, raising=False)
    smaller = {"outputs": 64, "inputs": 128} if op == "quantized_linear" else {}
    arguments = CASES[op].workloads[workload](CPU, **smaller)
    (baseline,) = list(baselines.lineup_of(op, workload).values())[1:]
    own = baseline.convert(arguments)
    torch.testing.assert_close(baseline(own)(**own), CASES[op].op(**arguments))


def test_a_broken_baseline_and_a_wrong_one_are_reported_beside_the_rest(bench, monkeypatch, capsys):
    lineup = {"broken": as_is(lambda **_: 1 / 0), "wrong": as_is(lambda x, **_: torch.zeros_like(x))}
    monkeypatch.setitem(baselines.LINEUPS, "rms_norm", lineup)
    status, rows = bench("rms_norm:*:forward", "--profile")
    ours, broken, wrong = rows["rms_norm 32768x4096"].measurements
    assert status == 1
    assert broken.failure == "ZeroDivisionError: division by zero"
    assert wrong.difference == 1.0
    assert "opweld::rms_norm" in [kernel.name for kernel in ours.kernels]
    assert "broken failed: ZeroDivisionError" in capsys.readouterr().out


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_errors_are_the_ops_and_the_references_against_float64(direction, bench, monkeypatch):
    case = CASES["gated_activation"]
    wrong = mock.Mock(side_effect=lambda **arguments: case.op(**arguments) * 1.25)
    monkeypatch.setitem(CASES, "gated_activation", dataclasses.replace(case, op=wrong))
    (row,) = bench(f"gated_activation:*:{direction}")[1].values()
    assert row.errors.ours == pytest.approx(0.25, abs=0.01) and 2**-11 < row.errors.torch < 2**-7
    assert [row.errors for row in bench("gated_activation:*:forward", "--no-errors")[1].values()] == [None]


def test_a_reference_that_does_not_fit_costs_only_the_errors(bench, monkeypatch, capsys):
    monkeypatch.setattr(op_trials, "errors_of", mock.Mock(side_effect=torch.OutOfMemoryError))
    status, rows = bench("matmul:gemm-2048:forward")
    assert status == 0 and rows["matmul gemm-2048"].baselines
    assert "gemm-2048 has no error figure: the reference does not fit in memory" in capsys.readouterr().out


@pytest.mark.parametrize("workload", ["tf32-4096", "fp32-4096"])
def test_a_float32_workload_has_its_own_setting_and_ceiling(workload, local_workers, monkeypatch):
    settings, before = set(), torch.backends.cuda.matmul.fp32_precision
    baseline = as_is(lambda input, other: settings.add(dot_precision(torch.float32)) or input @ other)
    monkeypatch.setitem(baselines.LINEUPS, "matmul", {"baseline": baseline})
    monkeypatch.setitem(CASES["matmul"].workloads, workload, lambda _: dict.fromkeys(("input", "other"), torch.eye(8)))
    ((trial,),) = op_races([f"matmul:{workload}:forward"], hardware.describe(CPU), CPU)
    trial.prepare()
    trial.time_round()
    assert settings == {"rounded_tf32" if "tf32" in workload else "ieee"}
    assert trial.row.arithmetic == workload[:4] and trial.row.machine.matmul_operations_per_second[workload[:4]] > 0
    assert torch.backends.cuda.matmul.fp32_precision == before


def test_the_sweep_launches_each_candidate(bench, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    seen = set()
    monkeypatch.setattr(
        Launch, "run", lambda launch: seen.add(tuple(map(launch.arguments.get, ("BLOCK_M", "num_stages"))))
    )
    monkeypatch.setitem(
        CASES["matmul"].workloads, "gemm-4096", lambda _: dict.fromkeys(("input", "other"), normal(CPU, 64, 64))
    )
    matmul_tiles.main(["matmul:gemm-4096", "--device=cpu"])
    assert seen == {(tiles.block_m, tiles.num_stages) for tiles in matmul_tiles.CANDIDATES}
    assert capsys.readouterr().out.count("x ") == len(matmul_tiles.CANDIDATES)


def test_a_baseline_that_leaves_the_cache_unwritten_differs(bench, monkeypatch):
    monkeypatch.setitem(baselines.LINEUPS, "kv_cache_append", {"idle": as_is(lambda **_: None)})
    _, rows = bench("kv_cache_append:*16-bit")
    (idle,) = rows["kv_cache_append 8192-16-bit"].baselines
    assert idle.difference > 0.5


def test_a_baseline_with_no_outputs_is_compared_by_what_it_writes(bench, monkeypatch):
    monkeypatch.setitem(baselines.LINEUPS, "rope_cache_append", {"idle": as_is(lambda **_: None)})
    _, rows = bench("rope_cache_append")
    assert all(len(row.baselines) == 1 and row.baselines[0].difference > 0.5 for row in rows.values())


def test_a_baselines_own_inputs_are_converted_beforehand_and_taken_in_turn(bench, monkeypatch):
    converted, taken = [], []

    def convert(arguments):
        converted.append(arguments)
        return {"x": arguments["x"], "number": len(converted) - 1}

    baseline = OnOwnInputs(convert, as_is(lambda x, number: taken.append(number) or x))
    monkeypatch.setitem(baselines.LINEUPS, "rms_norm", {"baseline": baseline})
    monkeypatch.setattr(hardware, "cache_bytes", lambda device: 800)
    monkeypatch.setattr(timing, "sample_device_seconds", lambda call, device: call() and 1.0)
    ((trial,),) = op_races(["rms_norm:*:forward"], MACHINE, CPU)
    trial.prepare()
    assert len(converted) == 3
    for _ in range(3):
        trial.time_round()
    assert (len(converted), taken) == (3, [0, 1, 2, 0])


@pytest.mark.parametrize(
    ("seconds", "launch", "replayed"),
    [(1e-4, 0, [True, False, True]), (1e-2, 9e-3, [True, False, True]), (1e-2, 1e-3, [False] * 3)],
)
def test_short_calls_are_replayed_unless_they_wait_for_the_device(seconds, launch, replayed, bench, monkeypatch):
    ((trial,),) = op_races(["layer_norm:*:forward"], MACHINE, CPU)
    trial.prepare()
    monkeypatch.setattr(timing, "wall_seconds", lambda *_, waits: launch)
    trial.device = torch.device("cuda")
    waits = iter([False, True, False])
    monkeypatch.setattr(timing, "waits_for_device", lambda call: next(waits))
    monkeypatch.setattr(timing, "capture", lambda call, repeats: types.SimpleNamespace(repeats=repeats))
    monkeypatch.setattr(timing, "sample_device_seconds", lambda call, device: seconds * getattr(call, "repeats", 1))
    trial.time_round()
    trial.time_round()
    assert [each.replayed for each in trial.row.measurements] == replayed
    assert all(each.samples == pytest.approx([seconds] * 2) for each in trial.row.measurements)


def test_input_sets_outgrow_the_cache_and_share_what_already_does():
    counter = itertools.count()

    def draw():
        return {"weights": torch.empty(1000), "routing": torch.tensor(next(counter))}

    sets = input_sets(draw(), draw, bytes_moved=150, cache_bytes=100)
    assert [each["routing"] for each in sets] == [0, 1, 2]
    assert all(each["weights"] is sets[0]["weights"] for each in sets)


def test_ops_are_timed_without_an_optional_package(bench, monkeypatch):
    monkeypatch.setattr(hardware, "_PACKAGES", ("torch", "not_installed"))
    status, rows = bench("add_rms_norm:32768x4096:forward", "--no-errors")
    assert status == 0 and [list(row.machine.versions) for row in rows.values()] == [["torch"]]


def test_every_named_lineup_has_its_workload():
    known = {key for name, case in CASES.items() for each in case.workloads for key in (name, f"{name}:{each}")}
    assert baselines.LINEUPS.keys() <= known


def test_selectors_choose_each_row_once():
    races = op_races(["fused_moe:T?:forward", "moe_sort", "fused_moe:T1"], MACHINE, CPU)
    assert [trial.row.name for (trial,) in races] == ["fused_moe T1", "moe_sort T8192", "fused_moe T1 with backward"]
    with pytest.raises(ValueError, match="'T2' in 'fused_moe:T2' matches none of T1, T64, T8192"):
        op_races(["fused_moe:T2"], MACHINE, CPU)


@pytest.mark.gpu
def test_a_graph_replays_every_call_and_a_read_back_is_noticed():
    count = torch.zeros((), device="cuda")
    replay = timing.capture(lambda: count.add_(1), repeats=5)
    count.zero_()
    replay()
    assert count.item() == 5
    assert timing.waits_for_device(count.item)
    assert not timing.waits_for_device(count.clone)
