"""A model under one compiler: cold compilation, peak memory, distance from eager and wall time."""

import contextlib
import functools
import gc
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opweld.benchmarks.harness import contenders, hardware, networks
from opweld.benchmarks.harness.contenders import (
    ACCELERATED,
    DECODE_STEP,
    IN_16_BITS,
    OPWELD,
    Contender,
    missing_package,
)
from opweld.benchmarks.harness.inductor_internals import tuning_within
from opweld.benchmarks.harness.tasks import TASKS
from opweld.benchmarks.harness.tasks.base import Task
from opweld.benchmarks.harness.tasks.encoding import Encode
from opweld.benchmarks.harness.tasks.inference import Decode, Verify
from opweld.benchmarks.harness.timing import PROFILED_CALLS, profile_kernels, wall_seconds
from opweld.benchmarks.harness.trial import Trial
from opweld.benchmarks.harness.workloads import DEFAULT_WORKLOADS, Workload, select
from opweld.benchmarks.reporting.results import Machine, Measurement, Row
from opweld.graph_passes.recording import recorded_rewrites
from opweld.hf import accelerate
from opweld.hf.speculative.refusals import check_decoder
from opweld.quantization.quantize import quantize

# A second length compiles again, with dynamic shapes, and a CUDA graph is recorded only after a trial run.
WARM_UP_CALLS = 5
_CONTEXT_BYTES = 2**30
_TUNING_SECONDS = 60
# Beside a call this long, taking the device over from another process costs nothing.
_LONG_CALL_SECONDS = 0.06


@dataclass
class ModelTrial(Trial):
    model_name: str
    task_class: type[Task]
    batch: int
    tokens: int
    contender: Contender
    steady_bytes: int = 0
    """An estimate of the memory that it needs once eager's result has been taken."""

    cold_caches = True

    def prepare(self) -> None:
        (measurement,), contender = self.row.measurements, self.contender
        is_checked = contender.backend is not None or contender.patch is not None
        model = self._load()
        # Eager goes first, while the model is still as it came.
        work = (model, self.batch, self.tokens)
        expected = self.task_class.eager_result(*work, WARM_UP_CALLS + 1) if is_checked else None
        if contender.patch:
            contender.patch(model)
        self._task = self.task_class(*work)
        self._keep_only(self.steady_bytes)
        if contender.accelerates:
            self._forward = accelerate(model, options=contender.options)
        else:
            self._forward = self._task.compile(contender.backend, contender.options)

        warm_up_seconds = self._warm_up()
        if contender.backend is not None:
            measurement.compile_seconds = warm_up_seconds
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.reset_peak_memory_stats(self.device)
        output = self._step()
        if self.device.type == "cuda":
            measurement.peak_bytes = hardware.peak_bytes(self.device)
        if is_checked:
            measurement.difference = self._task.difference(output, expected)
        if measurement.peak_bytes:
            self._keep_only(_CONTEXT_BYTES + measurement.peak_bytes)
        if contender.kernels_alone:
            self._kernel_seconds()  # The profiler is slow to start, and later every other process would wait for it.

    def time_round(self) -> None:
        samples = self.row.measurements[0].samples
        if not samples or samples[-1] < _LONG_CALL_SECONDS:
            self._step()  # Another process has had the device, and at first the allocator has to grow again.
        if self.contender.kernels_alone:
            seconds = self._kernel_seconds()
        else:
            seconds = wall_seconds(self._step, self._task.calls_per_round, self.device)
        samples.append(seconds)

    def profile(self) -> None:
        self.row.measurements[0].kernels = profile_kernels(self._step, self.device, self.host.alone)

    def _load(self) -> Any:
        if self.contender.module:
            importlib.import_module(self.contender.module)
        torch.manual_seed(0)
        model = networks.load(self.model_name, self.device)
        if self.contender.weights:
            quantize(model, self.contender.weights, activations=self.contender.activations)
        return self.task_class.adapt(model)

    def _warm_up(self) -> float:
        start = self.host.clock()
        with tuning_within(self.host.alone) if self.contender.tunes else contextlib.nullcontext():
            with recorded_rewrites() as report:  # Later calls may compile the same sites again.
                self._step()
            wall_seconds(self._step, WARM_UP_CALLS - 1, self.device)
        self.row.measurements[0].fused = dict(report.fused)
        return self.host.clock() - start

    def _keep_only(self, memory_bytes: int) -> None:
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
        self.host.reserve(memory_bytes)

    def _kernel_seconds(self) -> float:
        kernels = profile_kernels(self._step, self.device)
        if not kernels:
            raise RuntimeError("the profiler saw no kernels")
        return sum(kernel.seconds for kernel in kernels)

    def _step(self) -> torch.Tensor:
        return self._task.step(self._forward)


@dataclass(frozen=True)
class Request:
    """What the command line asks of every row."""

    rounds: int
    batch: int | None = None
    tokens: int | None = None
    more_contenders: Sequence[Contender] = ()
    all_baselines: bool = False


def model_races(
    selectors: Sequence[str], request: Request, machine: Machine, device: torch.device
) -> list[list[Trial]]:
    """The trials for each selector, or for the default set. Bad input raises before anything is run."""
    chosen = [workload for selector in selectors for workload in select(selector)] or DEFAULT_WORKLOADS
    outline_of = functools.cache(functools.partial(networks.load, device=torch.device("meta")))
    races: dict[str, list[Trial]] = {}
    for workload in (each.resized(request.batch, request.tokens) for each in chosen):
        task = TASKS[workload.task]
        if networks.kind_of(workload.model) not in task.kinds:
            wanted = " or ".join(kind.value for kind in task.kinds)
            raise ValueError(f"{workload.task} needs {wanted}, and {workload.model!r} is not one")
        if obstacle := missing_package(task.package):
            row = Row("model", _name(workload), machine, [Measurement(OPWELD.name, True, not_run=obstacle)])
            row.group = task.group
            race: list[Trial] = [ModelTrial(row, device, 0, workload.model, task, 0, 0, OPWELD)]
        else:
            race = _race(workload, outline_of(workload.model), request, machine, device)
        races.setdefault(race[0].row.name, race)
    return list(races.values())


def _race(workload: Workload, outline: Any, request: Request, machine: Machine, device: torch.device) -> list[Trial]:
    task = TASKS[workload.task]
    if task is Verify:
        check_decoder(outline, "16-bit", {})
    calls = WARM_UP_CALLS + 1 + request.rounds * (task.calls_per_round + 1) + 2 * PROFILED_CALLS
    batch, tokens = workload.batch or task.default_batch, task.length(outline, workload.tokens, calls)
    name = _name(workload.resized(batch, tokens))
    weights = sum(parameter.nbytes for parameter in outline.parameters())
    base = _CONTEXT_BYTES + weights

    race: list[Trial] = []
    for contender, work in _line_up(workload, outline, request):
        ours = contender.backend == "opweld" and contender not in (DECODE_STEP, IN_16_BITS)
        measurement = Measurement(contender.name, ours, not_run=missing_package(contender.module))
        row = Row("model", name, machine, [measurement], group=task.group)
        is_compiled = contender.backend is not None
        steady = base + task.working_bytes(outline, batch, tokens, is_compiled)
        # Rounded weights stand beside the dense ones for a moment.
        most = max(steady, base + task.checking_bytes(outline, batch, tokens), base + weights * bool(contender.weights))
        seconds = workload.seconds * is_compiled + _TUNING_SECONDS * contender.tunes
        job = (workload.model, work, batch, tokens, contender, steady)
        race.append(ModelTrial(row, device, 0 if measurement.not_run else most, *job, seconds=seconds))
    return race


def _name(workload: Workload) -> str:
    """With colons for its spaces, this is the row's selector."""
    task = TASKS[workload.task]
    size = (workload.batch or task.default_batch, workload.tokens or task.default_tokens)
    is_default = size == (task.default_batch, task.default_tokens)
    return f"{workload.model} {workload.task}" + ("" if is_default else " {}x{}".format(*size))


def _line_up(workload: Workload, outline: Any, request: Request) -> list[tuple[Contender, type[Task]]]:
    task = TASKS[workload.task]
    ours = [OPWELD, *[ACCELERATED] * (task is Encode)]
    ours += [each for each in request.more_contenders if each.backend == "opweld"]
    ours = [contenders.with_leave_to_round(each, task) for each in ours]
    if task is Verify:  # It calls opweld's ops under any compiler. What it must be weighed against is a plain step.
        return [*((each, task) for each in ours), (DECODE_STEP, Decode)]
    baselines = list(workload.baselines or ())
    if request.all_baselines or not baselines:
        baselines = contenders.baselines_for(outline, task)
    baselines += [each for each in request.more_contenders if each.backend != "opweld" and each not in baselines]
    return [(each, task) for each in (*ours, *baselines)]
