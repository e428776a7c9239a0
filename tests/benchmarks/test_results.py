import dataclasses
import json
import re

import pytest

from opweld.benchmarks.reporting import results
from opweld.benchmarks.reporting.chart import draw
from opweld.benchmarks.reporting.results import Errors, Kernel, Machine, Measurement, Row
from opweld.benchmarks.reporting.table import format_results, markdown_table
from opweld.cli import main

pytestmark = pytest.mark.no_device

GPU = Machine("Some GPU", {"torch": "2.11.0"}, copy_bytes_per_second=2e12)


def op_row(name="norm wide", seconds=100e-6, machine=GPU):
    measurements = [
        Measurement("opweld", ours=True, samples=[seconds, 9.0, seconds]),
        Measurement("slow", ours=False, samples=[300e-6], difference=1e-3),
        Measurement("fast", ours=False, samples=[80e-6], difference=2e-3),
        Measurement("broken", ours=False, samples=[1e-9], failure="RuntimeError: no kernel"),
    ]
    return Row("op", name, machine, measurements, bytes_moved=10**8, operations=10**8)


def model_row():
    kernels = [Kernel("gemm", 4e-3, 64.0), Kernel("attention", 1e-3, 16.0)]
    measurements = [
        Measurement("opweld", True, [0.01], compile_seconds=31.0, peak_bytes=2**31, fused={"moe": 4}, kernels=kernels),
        Measurement("opweld[disable=moe]", True, failure="OutOfMemoryError: full"),
        Measurement("Inductor", False, [0.015], difference=0.01),
    ]
    return Row("model", "llama prefill", GPU, measurements)


def cells(text, first):
    (line,) = (line for line in text.splitlines() if line.startswith(f"| {first} "))
    return [cell.strip() for cell in line.split("|")[1:-1]]


def test_json_keeps_everything_and_the_ratio_to_each_baseline(tmp_path):
    rows, path = [dataclasses.replace(op_row(), errors=Errors(1e-3, 2e-3)), model_row()], tmp_path / "run.json"
    results.save(rows, path)
    assert results.load([path]) == rows
    assert json.loads(path.read_text())[0]["measurements"][0]["speedups"] == pytest.approx({"fast": 0.8, "slow": 3.0})
    saved = json.loads(path.read_text())[0]
    assert (saved["strongest_baseline"], saved["measurements"][0]["speedup"]) == ("fast", pytest.approx(0.8))
    assert list(tmp_path.iterdir()) == [path]


def test_a_later_row_replaces_only_its_twin_on_the_same_device(tmp_path):
    rerun, elsewhere = op_row(seconds=50e-6), op_row(machine=dataclasses.replace(GPU, device="Other GPU"))
    results.save([op_row(), model_row()], tmp_path / "old.json")
    results.save([elsewhere, rerun], tmp_path / "new.json")
    assert results.load([tmp_path / "old.json", tmp_path / "new.json"]) == [rerun, model_row(), elsewhere]


def test_table_reports_a_loss_against_the_fastest_baseline_that_ran():
    text = format_results([op_row()])
    baselines = "slow 300.0 us (3.00x), fast 80.0 us (0.80x), broken failed"
    assert cells(text, "norm wide")[1:] == ["100.0 us", "1,000 GB/s, 50% of copy", "0.80x", baselines, "2.0e-03"]
    assert "Some GPU; torch 2.11.0" in text
    assert "norm wide, broken failed: RuntimeError: no kernel" in text


def test_table_rates_arithmetic_in_operations():
    text = format_results([dataclasses.replace(op_row(), operations=5 * 10**10)])
    assert cells(text, "norm wide")[2] == "500 TFLOP/s"


@pytest.mark.parametrize(
    ("operations", "rate"), [(5e10, "500 TFLOP/s, 80% of bf16 matmul"), (3e10, "1,000 GB/s, 50% of copy")]
)
def test_table_gives_the_share_of_the_ceiling_that_binds(operations, rate):
    machine = dataclasses.replace(GPU, matmul_operations_per_second={"bf16": 625e12, "fp32": 50e12})
    text = format_results([dataclasses.replace(op_row(machine=machine), operations=operations, arithmetic="bf16")])
    assert cells(text, "norm wide")[2] == rate
    assert "625 in bf16, 50 in fp32" in text


def test_table_has_the_errors_where_they_were_measured():
    text = format_results([dataclasses.replace(op_row(), errors=Errors(1e-3, 4e-3)), op_row("other")])
    assert [cells(text, name)[-2:] for name in ("Op", "norm wide", "other")] == [
        ["Error", "torch's error"], ["1.0e-03", "4.0e-03"], ["", ""]
    ]  # fmt: skip


def test_the_geometric_mean_counts_the_rows_that_ran():
    failed = op_row("c")
    failed.measurements[0].failure = "RuntimeError: no kernel"
    text = format_results([op_row("a", 20e-6), op_row("b", 80e-6), failed])
    assert "2.000x over the fastest baseline (2 of 3 rows), 2.000x over fast (2 of 3 rows), 7.500x over slow" in text
    assert "Geometric mean" not in format_results([op_row()])


def test_the_published_results_load(pytestconfig):
    rows = results.load((pytestconfig.rootpath / "docs/results").glob("*.json"))
    text = format_results(rows)
    assert rows and all(f"| {row.name} " in text for row in rows)


def test_table_of_a_model_with_its_profile():
    text = format_results([model_row()])
    assert cells(text, "llama prefill")[1:] == [
        "opweld", "10.00 ms", "1.50x", "Inductor", "31 s", "2.00 GiB", "", "4 moe"
    ]  # fmt: skip
    assert "5.00 ms in 80 launches" in text


def test_a_profile_keeps_what_tells_kernels_apart():
    row = model_row()
    row.measurements[0].kernels = [Kernel("void at::native::(anonymous namespace)::copy<c10::BFloat16>(int)", 1e-3, 2)]
    assert "1.00 ms in 2: `copy<BFloat16>(int)`" in format_results([row])


def test_a_baseline_that_was_not_run_is_named_in_the_table_and_the_chart():
    row = model_row()
    row.measurements.append(Measurement("Liger", False, not_run="it needs the package liger-kernel"))
    assert "llama prefill, Liger was not run: it needs the package liger-kernel" in format_results([row])
    assert draw([row]).axes[0].texts[0].get_text() == "1.50x Inductor (no time for Liger)"


def test_chart_lists_rows_under_their_groups():
    rows = [dataclasses.replace(op_row(name), group=group) for name, group in ("aX", "bY", "cX", ("d", None))]
    assert [label.get_text() for label in draw(rows).axes[0].get_yticklabels()] == [*"XacYb", "Other", "d"]


def test_a_bar_in_a_cell_does_not_end_it():
    assert markdown_table(["a", "b"], [["x | y", "z"]]).splitlines()[-1] == r"| x \| y | z |"


def test_each_table_of_the_published_page_has_one_header(pytestconfig):
    page = (pytestconfig.rootpath / "docs/benchmarks.md").read_text("utf-8")
    tables = [table.splitlines() for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE)]
    assert tables
    for lines in tables:
        assert [number for number, line in enumerate(lines) if set(line) <= set("|- ")] == [1], lines[0]
        assert {line.count("|") for line in lines} == {lines[0].count("|")}, lines[0]


def test_chart_has_a_bar_for_each_of_our_contenders():
    models, ops = draw([op_row(), model_row()]).axes
    assert [bar.get_x() + bar.get_width() for bar in models.patches + ops.patches] == pytest.approx([1.5, 1, 0.8])
    assert [note.get_text() for note in models.texts + ops.texts] == [
        "1.50x Inductor",
        "failed",
        "0.80x fast (no time for broken)",
    ]


@pytest.mark.parametrize(("chart", "signature"), [("chart.png", b"\x89PNG"), ("chart.svg", b"<?xml")])
def test_report_redraws_saved_runs(chart, signature, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    results.save([op_row()], tmp_path / "ops.json")
    results.save([model_row()], tmp_path / "models.json")
    assert main(["bench", "report", "ops.json", "models.json", "--chart", chart, "--json", "all.json"]) == 0
    assert capsys.readouterr().out == format_results([op_row(), model_row()]) + "\n"
    assert (tmp_path / chart).read_bytes().startswith(signature)
    assert results.load([tmp_path / "all.json"]) == [op_row(), model_row()]


@pytest.mark.parametrize("content", [b"", b"\xff\x00\xfe", b"3", b'{"rows": []}', b'[{"name": "x"}]'])
def test_other_files_are_refused(content, tmp_path):
    path = tmp_path / "other.json"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"other\.json does not hold results"):
        results.load([path])
