"""What a benchmark records, and its JSON form."""

import dataclasses
import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Machine:
    device: str
    versions: dict[str, str]
    copy_bytes_per_second: float
    """The ceiling of memory-bound work: bytes read plus bytes written by a large copy."""
    matmul_operations_per_second: dict[str, float] = field(default_factory=dict)
    """The ceilings of the rest, by arithmetic: the rates of large products in torch."""

    def __str__(self) -> str:
        return f"{self.device}; " + ", ".join(f"{package} {version}" for package, version in self.versions.items())


@dataclass(frozen=True)
class Kernel:
    """One line of a profile, averaged over calls."""

    name: str
    seconds: float
    launches: float


@dataclass(frozen=True)
class Errors:
    """Relative distances from an op's reference in float64: the op's, and the reference's in the op's own dtypes."""

    ours: float
    torch: float


@dataclass
class Measurement:
    """One contender's result. A field that does not apply to the benchmark stays empty."""

    contender: str
    ours: bool
    samples: list[float] = field(default_factory=list)
    """Seconds per call, one for each round."""
    failure: str | None = None
    not_run: str | None = None
    """Why a contender that belongs in the row was not started, such as a package that is missing."""
    difference: float | None = None
    """Relative distance of the results from opweld's (ops) or from eager's (models)."""
    replayed: bool | None = None
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    fused: dict[str, int] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)

    @property
    def is_out(self) -> bool:
        return bool(self.failure or self.not_run)

    @property
    def timed(self) -> bool:
        return bool(self.samples) and self.failure is None

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


@dataclass
class Row:
    """One piece of work and its contenders, who all ran in the same run."""

    kind: Literal["op", "model"]
    name: str
    machine: Machine
    measurements: list[Measurement]
    bytes_moved: int | None = None
    operations: int | None = None
    arithmetic: str | None = None
    """Which of the machine's ceilings bounds the operations."""
    errors: Errors | None = None
    why_no_errors: str | None = None
    group: str | None = None
    """The kind of work, under which the chart lists a model's row."""

    @property
    def failed(self) -> bool:
        return any(measurement.failure for measurement in self.measurements)

    @property
    def ours(self) -> list[Measurement]:
        return [measurement for measurement in self.measurements if measurement.ours and measurement.timed]

    @property
    def baselines(self) -> list[Measurement]:
        """The baselines that have a time, fastest first."""
        timed = [measurement for measurement in self.measurements if not measurement.ours and measurement.timed]
        return sorted(timed, key=lambda baseline: baseline.seconds)

    @property
    def strongest_baseline(self) -> str | None:
        return next((baseline.contender for baseline in self.baselines), None)

    def speedup(self, measurement: Measurement) -> float | None:
        """Over the strongest baseline."""
        return min(self.speedups(measurement).values(), default=None)

    def speedups(self, measurement: Measurement) -> dict[str, float]:
        """How many times faster than each baseline `measurement` is, fastest baseline first. Below 1 is a loss."""
        if not (measurement.ours and measurement.timed):
            return {}
        return {baseline.contender: baseline.seconds / measurement.seconds for baseline in self.baselines}


def save(rows: Iterable[Row], path: Path) -> None:
    """Write the rows by renaming a draft, so that an interrupted run leaves a whole file."""
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(json.dumps([_row_to_json(row) for row in rows], indent=1) + "\n")
    draft.replace(path)


def load(paths: Iterable[Path]) -> list[Row]:
    """Merge saved runs. A later row replaces, as a whole, an earlier one for the same work on the same device."""
    merged: dict[tuple[str, str], Row] = {}
    for path in paths:
        try:
            rows = [_row_from_json(**row) for row in json.loads(path.read_bytes())]
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} does not hold results of `opweld bench`: {error}") from error
        merged |= {(row.machine.device, row.name): row for row in rows}
    return list(merged.values())


def _row_to_json(row: Row) -> dict[str, Any]:
    # The median and the ratios are derived, and written only for those who read the file.
    measurements = [
        dataclasses.asdict(each)
        | {"seconds": each.seconds if each.timed else None}
        | {"speedup": row.speedup(each), "speedups": row.speedups(each)}
        for each in row.measurements
    ]
    return dataclasses.asdict(row) | {"measurements": measurements, "strongest_baseline": row.strongest_baseline}


def _row_from_json(
    machine: dict[str, Any],
    measurements: list[dict[str, Any]],
    errors: dict[str, float] | None = None,
    strongest_baseline: object = None,
    **fields: Any,
) -> Row:
    return Row(
        machine=Machine(**machine),
        measurements=[_measurement_from_json(**each) for each in measurements],
        errors=Errors(**errors) if errors else None,
        **fields,
    )


def _measurement_from_json(
    kernels: list[dict[str, Any]], seconds: object, speedups: object, speedup: object = None, **fields: Any
) -> Measurement:
    return Measurement(kernels=[Kernel(**kernel) for kernel in kernels], **fields)
