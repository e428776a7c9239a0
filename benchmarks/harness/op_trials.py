"""An op beside its baselines, on one workload of its `OpCase`, by device time."""

import fnmatch
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from opweld.benchmarks.accuracy.errors import errors_of, gradients_for
from opweld.benchmarks.baselines import lineup_of
from opweld.benchmarks.baselines.entrants import OURS, Function, OnOwnInputs
from opweld.benchmarks.harness import hardware, timing
from opweld.benchmarks.harness.trial import Trial, in_a_line, recording_failure, relative_difference
from opweld.benchmarks.reporting.results import Machine, Measurement, Row
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.runtime.case import Arguments

# Launching can take the host several hundred microseconds, so below this a call is replayed from a CUDA graph.
_REPLAY_BELOW_SECONDS = 1e-3
_CALLS_PER_GRAPH = 8
# Data is read from memory, as in a model, if this many L2 caches' worth goes by before it is read again.
_CACHE_MULTIPLE = 4
_MOST_INPUT_SETS = 128
_TYPICAL_BYTES = 4 * 10**9

Step = Callable[[], Sequence[torch.Tensor]]


@dataclass
class OpTrial(Trial):
    op_name: str
    workload: str
    backward: bool

    def prepare(self) -> None:
        case = CASES[self.op_name]
        draw = functools.partial(case.workloads[self.workload], self.device)
        torch.manual_seed(0)
        first = draw()
        cost = case.cost(first)
        if not self.backward:
            self.row.bytes_moved, self.row.operations = cost.bytes_moved, cost.operations
            leading = next(value for value in first.values() if isinstance(value, torch.Tensor))
            self.row.arithmetic = hardware.arithmetic_of(leading.dtype, precision_for(self.workload))
        self._inputs = input_sets(first, draw, cost.bytes_moved, hardware.cache_bytes(self.device))
        self._steps: dict[str, Step] = {}
        self._graphs: dict[str, timing.Call] = {}

        lineup = lineup_of(self.op_name, self.workload)
        ours: Sequence[torch.Tensor] = ()
        for measurement in self._remaining():
            with recording_failure(measurement):
                entrant, inputs = lineup[measurement.contender], self._inputs
                if isinstance(entrant, OnOwnInputs):
                    inputs = [entrant.convert(arguments) for arguments in inputs]
                # What is compared is written to copies, or a contender that wrote nothing would agree with the last.
                copies = {name: inputs[0][name].clone() for name in case.mutates if inputs[0].get(name) is not None}
                step = self._make_step(entrant(inputs[0]), [inputs[0] | copies, *inputs[1:]])
                self._steps[measurement.contender] = step
                results = [*copies.values(), *step()]
                if measurement.ours:
                    ours = results
                elif ours and results:
                    measurement.difference = _largest_difference(results, ours)

    def time_round(self) -> None:
        if self.device.type == "cuda" and not any(measurement.samples for measurement in self.row.measurements):
            self._capture_if_short()
        # A GPU at its power limit slows down as a round goes on, so the order alternates.
        turns = list(self._remaining())
        for measurement in reversed(turns) if turns and len(turns[0].samples) % 2 else turns:
            with recording_failure(measurement):
                if graph := self._graphs.get(measurement.contender):
                    seconds = timing.sample_device_seconds(graph, self.device) / self._calls_per_graph
                else:
                    seconds = timing.sample_device_seconds(self._steps[measurement.contender], self.device)
                measurement.samples.append(seconds)
                measurement.replayed = graph is not None

    def measure_errors(self) -> None:
        try:
            with hardware.float32_precision(precision_for(self.workload)):
                self.row.errors = errors_of(CASES[self.op_name], self._inputs[0], self.backward)
        except torch.OutOfMemoryError:
            self.row.why_no_errors = "the reference does not fit in memory"
        except Exception as error:  # The times stand without it.
            self.row.why_no_errors = in_a_line(error)

    def profile(self) -> None:
        for measurement in self._remaining():
            step = self._steps[measurement.contender]
            measurement.kernels = timing.profile_kernels(step, self.device, self.host.alone)

    @property
    def _calls_per_graph(self) -> int:
        return len(self._inputs) * math.ceil(_CALLS_PER_GRAPH / len(self._inputs))

    def _remaining(self) -> Iterator[Measurement]:
        return (measurement for measurement in self.row.measurements if not measurement.failure)

    def _capture_if_short(self) -> None:
        """Decide for all contenders at once, so that all are timed the same way."""
        shows_the_host = False
        for measurement in self._remaining():
            with recording_failure(measurement):
                step = self._steps[measurement.contender]
                seconds = timing.sample_device_seconds(step, self.device)
                launch_seconds = timing.wall_seconds(step, 1, self.device, waits=False)
                shows_the_host |= seconds < max(_REPLAY_BELOW_SECONDS, 2 * launch_seconds)
        if not shows_the_host:
            return
        for measurement in self._remaining():
            with recording_failure(measurement):
                step = self._steps[measurement.contender]
                if not timing.waits_for_device(step):
                    self._graphs[measurement.contender] = timing.capture(step, self._calls_per_graph)

    def _make_step(self, function: Function, sets: Sequence[Arguments]) -> Step:
        """A call of `function` on the next input set, which returns its outputs or else its inputs' gradients."""
        case, inputs = CASES[self.op_name], itertools.cycle(sets)
        output_gradients: list[torch.Tensor] = []

        def call(arguments: Arguments) -> list[torch.Tensor]:
            result = function(**arguments)
            outputs = [result] if isinstance(result, torch.Tensor) else result or []
            return [output for position, output in enumerate(outputs) if position not in case.private_outputs]

        def forward() -> Sequence[torch.Tensor]:
            return call(next(inputs))

        def forward_and_backward() -> Sequence[torch.Tensor]:
            arguments = next(inputs)
            leaves = {name: arguments[name].detach().requires_grad_() for name in case.leaves_in(arguments)}
            outputs = [output for output in call(arguments | leaves) if output.requires_grad]
            if not output_gradients:
                output_gradients.extend(gradients_for(outputs))
            return torch.autograd.grad(outputs, list(leaves.values()), output_gradients)

        return hardware.float32_precision(precision_for(self.workload))(
            forward_and_backward if self.backward else forward
        )


def precision_for(workload: str) -> str:
    """torch's setting for float32 products, under which a workload's contenders run."""
    return "tf32" if workload.startswith("tf32") else "ieee"


def input_sets(first: Arguments, draw: Callable[[], Arguments], bytes_moved: int, cache_bytes: int) -> list[Arguments]:
    """Enough sets of arguments that going through them in turn defeats the cache.

    A tensor that does so by itself is shared: each set routes its tokens differently, but to the same experts.
    """
    enough = _CACHE_MULTIPLE * cache_bytes
    shared = {name: value for name, value in first.items() if isinstance(value, torch.Tensor) and value.nbytes > enough}
    count = min(_MOST_INPUT_SETS, math.ceil(enough / bytes_moved))
    return [first, *(draw() | shared for _ in range(count - 1))]


def op_races(selectors: Sequence[str], machine: Machine, device: torch.device) -> list[list[Trial]]:
    """A trial for each `OP[:WORKLOAD[:forward|backward]]`, or for all. Its contenders share a process."""
    available = [
        (op_name, workload, direction)
        for op_name, case in CASES.items()
        for workload in case.workloads
        for direction in (
            ("forward", "backward") if case.differentiable and workload not in case.forward_only else ("forward",)
        )
    ]
    chosen = dict.fromkeys(entry for selector in selectors or ["*"] for entry in _select(selector, available))
    races: list[list[Trial]] = []
    for op_name, workload, direction in chosen:
        backward = direction == "backward"
        measurements = [Measurement(name, ours=name == OURS) for name in lineup_of(op_name, workload)]
        row = Row("op", f"{op_name} {workload}" + (" with backward" if backward else ""), machine, measurements)
        races.append([OpTrial(row, device, _TYPICAL_BYTES, op_name, workload, backward)])
    return races


def _select(selector: str, entries: Sequence[tuple[str, str, str]]) -> Sequence[tuple[str, str, str]]:
    for position, pattern in enumerate(selector.split(":", maxsplit=2)):
        choices = dict.fromkeys(entry[position] for entry in entries)
        entries = [entry for entry in entries if fnmatch.fnmatchcase(entry[position], pattern)]
        if not entries:
            raise ValueError(f"{pattern!r} in {selector!r} matches none of {', '.join(choices)}")
    return entries


def _largest_difference(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    # A baseline may return only the leading outputs. torch's max, unlike Python's, never drops a NaN.
    pairs = zip(actual, expected, strict=False)
    return torch.tensor([relative_difference(*pair) for pair in pairs]).max().item()
