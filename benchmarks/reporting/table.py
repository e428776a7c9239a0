"""Results as Markdown tables, aligned so that they read well in a terminal too."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from opweld.benchmarks.reporting.results import Machine, Measurement, Row

_KERNELS_SHOWN, _NAME_WIDTH = 8, 72
# What is the same in most names of C++ kernels, and would crowd out what tells them apart.
_BOILERPLATE = re.compile(
    r"^void |(\w+|\(anonymous namespace\))::(?=[\w(])(?<!aten::)(?<!opweld::)|_generated_fort_native"
)


def format_results(rows: Sequence[Row]) -> str:
    """The tables of each machine, then the profiles and the failures."""
    sections = []
    for machine in dict.fromkeys(str(row.machine) for row in rows):
        own = [row for row in rows if str(row.machine) == machine]
        sections.append(f"{machine}. {_ceilings(own[-1].machine)}")
        if ops := [row for row in own if row.kind == "op"]:
            sections += [_op_table(ops), *_geometric_means(ops)]
        if models := [row for row in own if row.kind == "model"]:
            header = ["Model", "Contender", "Time", "Speed-up", "Over", "Compile", "Peak memory", "From eager", "Fused"]
            lines = [line for row in models for line in _model_lines(row)]
            sections += [markdown_table(header, lines), *_geometric_means(models)]
    sections += [_profile(row) for row in rows if any(each.kernels for each in row.measurements)]
    if unchecked := [row for row in rows if row.why_no_errors]:
        sections.append("\n".join(f"- {row.name} has no error figure: {row.why_no_errors}" for row in unchecked))
    if absent := [(row, each) for row in rows for each in row.measurements if each.not_run]:
        sections.append(
            "\n".join(f"- {row.name}, {each.contender} was not run: {each.not_run}" for row, each in absent)
        )
    if failures := [(row, each) for row in rows for each in row.measurements if each.failure]:
        sections.append("\n".join(f"- {row.name}, {each.contender} failed: {each.failure}" for row, each in failures))
    return "\n\n".join(sections)


def format_row(row: Row) -> str:
    """One line, for progress."""
    times = (f"{each.contender} {_time(each)} {_speedup(row, each)}".strip() for each in row.measurements)
    return f"{row.name}: " + "; ".join(times)


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _ceilings(machine: Machine) -> str:
    rates = ", ".join(f"{rate / 1e12:,.0f} in {kind}" for kind, rate in machine.matmul_operations_per_second.items())
    copy = f"A large copy moves {machine.copy_bytes_per_second / 1e9:,.0f} GB/s."
    return f"{copy} A large matmul's TFLOP/s are {rates}." if rates else copy


def _op_table(rows: Sequence[Row]) -> str:
    header = ["Op", "opweld", "Throughput", "Speed-up", "Baselines (speed-up over each)", "Rel. diff."]
    header += ["Error", "torch's error"] * any(row.errors for row in rows)
    return markdown_table(header, (_op_line(row)[: len(header)] for row in rows))


def _geometric_means(rows: Sequence[Row]) -> list[str]:
    """A line for each of our contenders. Each mean says how many rows it has, so that no failure flatters it unseen."""
    ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for ours in row.ours:
            if speedups := row.speedups(ours):
                for baseline, ratio in {"the fastest baseline": min(speedups.values()), **speedups}.items():
                    ratios[ours.contender][baseline].append(ratio)
    lines = []
    for contender, by_baseline in ratios.items():
        means = [
            f"{statistics.geometric_mean(each):.3f}x over {baseline} ({len(each)} of {len(rows)} rows)"
            for baseline, each in by_baseline.items()
            if len(each) > 1
        ]
        if means:
            lines.append(f"Geometric mean for {contender}: {', '.join(means)}.")
    return lines


def _op_line(row: Row) -> list[str]:
    ours, *baselines = row.measurements
    speedups = row.speedups(ours)
    described = [
        f"{baseline.contender} {_time(baseline)}"
        + (f" ({speedups[baseline.contender]:.2f}x)" if baseline.contender in speedups else "")
        for baseline in baselines
    ]
    differences = [baseline.difference for baseline in baselines if baseline.difference is not None]
    difference = f"{max(differences):.1e}" if differences else ""
    errors = [f"{row.errors.ours:.1e}", f"{row.errors.torch:.1e}"] if row.errors else ["", ""]
    return [row.name, _time(ours), _rate(row, ours), _speedup(row, ours), ", ".join(described), difference, *errors]


def _model_lines(row: Row) -> list[list[str]]:
    return [
        [
            row.name if each is row.measurements[0] else "",
            each.contender,
            _time(each),
            _speedup(row, each),
            next(iter(row.speedups(each)), ""),
            "" if each.compile_seconds is None else f"{each.compile_seconds:.0f} s",
            "" if each.peak_bytes is None else f"{each.peak_bytes / 2**30:.2f} GiB",
            "" if each.difference is None else f"{each.difference:.1e}",
            ", ".join(f"{count} {kind}" for kind, count in sorted(each.fused.items())),
        ]
        for each in row.measurements
    ]


def _time(measurement: Measurement) -> str:
    return format_seconds(measurement.seconds) if measurement.timed else "not run" if measurement.not_run else "failed"


def _speedup(row: Row, measurement: Measurement) -> str:
    speedup = row.speedup(measurement)
    return "" if speedup is None else f"{speedup:.2f}x"


def _rate(row: Row, measurement: Measurement) -> str:
    if not (measurement.timed and row.bytes_moved and row.operations is not None):
        return ""
    ceiling = row.machine.matmul_operations_per_second.get(row.arithmetic or "")
    # Current GPUs do 100 to 300 operations in the time that they move a byte. Below that, memory is the limit.
    balance = ceiling / row.machine.copy_bytes_per_second if ceiling else 100
    if row.operations > balance * row.bytes_moved:
        rate = row.operations / measurement.seconds
        return f"{rate / 1e12:,.0f} TFLOP/s" + (f", {rate / ceiling:.0%} of {row.arithmetic} matmul" if ceiling else "")
    rate = row.bytes_moved / measurement.seconds
    return f"{rate / 1e9:,.0f} GB/s, {rate / row.machine.copy_bytes_per_second:.0%} of copy"


def _profile(row: Row) -> str:
    """A list and not a table, whose padding would double its size."""
    lines = [f"Kernels of {row.name}, per call:", ""]
    for each in (each for each in row.measurements if each.kernels):
        seconds = sum(kernel.seconds for kernel in each.kernels)
        launches = sum(kernel.launches for kernel in each.kernels)
        lines.append(f"- {each.contender}: {format_seconds(seconds)} in {launches:.0f} launches")
        for kernel in each.kernels[:_KERNELS_SHOWN]:
            name = _BOILERPLATE.sub("", kernel.name)[:_NAME_WIDTH]
            lines.append(f"  - {format_seconds(kernel.seconds)} in {kernel.launches:.0f}: `{name}`")
    return "\n".join(lines)


def markdown_table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    cells = [[cell.replace("|", r"\|") for cell in line] for line in (header, *lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)
