"""The unit that a worker process runs."""

import contextlib
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from opweld.benchmarks.reporting.results import Measurement, Row


class Host:
    """A trial's dealings with the machine. Here it has that to itself; a worker's trial shares it."""

    def clock(self) -> float:
        """Seconds, which do not pass while the process is suspended."""
        return time.monotonic()

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """A block during which no other trial runs."""
        return contextlib.nullcontext()

    def reserve(self, memory_bytes: int) -> None:
        """From now on the trial needs this much of the device's memory, and others may have the rest."""


@dataclass
class Trial(ABC):
    """Some or all of a row's contenders. It is made cheaply, sent to a process of its own, and fills in `row` there."""

    row: Row
    device: torch.device
    memory_bytes: int
    """An estimate of the most device memory that it needs, which stands until it calls `host.reserve`."""
    seconds: float = field(default=0.0, kw_only=True)
    """An estimate of the time that `prepare` takes. The longest start first."""
    host: Host = field(default_factory=Host, kw_only=True)

    cold_caches: ClassVar[bool] = False
    """Whether the process starts with empty compile caches."""

    @abstractmethod
    def prepare(self) -> None:
        """Build, compile and check. Other trials use the device meanwhile."""

    @abstractmethod
    def time_round(self) -> None:
        """Add one sample to each measurement. Nothing else runs meanwhile."""

    def measure_errors(self) -> None:  # noqa: B027  (most trials have none to measure)
        """Compare with an exact result. Nothing else runs meanwhile, since that can take much of the memory."""

    @abstractmethod
    def profile(self) -> None:
        """Record each contender's kernels. The profiler slows later launches, so this comes last.

        Other trials run meanwhile, since starting the profiler and reading its trace take far longer than the calls.
        """


@contextlib.contextmanager
def recording_failure(*measurements: Measurement) -> Iterator[None]:
    """Turn an exception into a result, so that the other contenders and rows go on."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        for measurement in measurements:
            measurement.failure = measurement.failure or in_a_line(error)


def in_a_line(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return " ".join([f"{type(error).__name__}:", *lines[:2]])


def relative_difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference over the norm of `expected`."""
    if not expected.is_floating_point() or expected.element_size() == 1:
        actual, expected = actual.float(), expected.float()
    distance = torch.linalg.vector_norm(actual - expected, dtype=torch.float32)
    size = torch.linalg.vector_norm(expected, dtype=torch.float32)
    return (distance / size.clamp_min(torch.finfo(torch.float32).tiny)).item()
