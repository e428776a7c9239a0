"""Run a trial in a process of its own, so that compilation is parallel and a crash or a hang costs only that trial."""

import contextlib
import gc
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from ctypes import c_double
from multiprocessing.connection import Connection, wait
from typing import Literal

import torch

from opweld.benchmarks.harness import forking
from opweld.benchmarks.harness.inductor_internals import set_compile_threads
from opweld.benchmarks.harness.trial import Host, Trial, recording_failure
from opweld.benchmarks.reporting.results import Row

Step = Literal["prepare", "time_round", "measure_errors", "profile"]
Block = Callable[[], contextlib.AbstractContextManager[None]]

# A process asks for the machine, is told to go on, and says when it has done.
_MAY_I, _GO_ON, _DONE = "may I", "go on", "done"


class Worker:
    """The parent's handle on one process. `row` is the trial's row as of the last finished step."""

    def __init__(self, trial: Trial, threads: int, timeout: float) -> None:
        self.row, self.memory_bytes, self.timeout = trial.row, trial.memory_bytes, timeout
        self.busy = False
        """Whether a step has been started and has not finished."""
        self._deadline, self._is_closed = 0.0, False
        self._caches = tempfile.TemporaryDirectory(prefix="opweld-bench-", ignore_cleanup_errors=True)
        caches = forking.cache_variables(self._caches.name) if trial.cold_caches else {}
        context = forking.context_for(trial.device)
        self._suspended = context.RawValue(c_double)
        self._connection, child = context.Pipe()
        with child:
            arguments = (child, trial, self._suspended, threads, os.environ | caches)
            self._process = context.Process(target=_serve, args=arguments)
            self._process.start()

    @property
    def active(self) -> bool:
        """Whether any of its contenders is still in the race."""
        return not all(measurement.is_out for measurement in self.row.measurements)

    @staticmethod
    def with_news(workers: "list[Worker]") -> "Worker":
        """Wait until one of these busy workers has something to say, or is out of time."""
        first_due = min(workers, key=lambda worker: worker._seconds_left)
        if not first_due._seconds_left:
            return first_due
        ready = wait([worker._connection for worker in workers], first_due._seconds_left)
        return next((worker for worker in workers if worker._connection in ready), first_due)

    def start(self, step: Step) -> None:
        if self.active:
            self.busy, self._deadline = True, self._clock() + self.timeout
            with contextlib.suppress(ConnectionError):  # `attend` reports the dead process.
                self._connection.send(step)

    def attend(self, alone: Block = contextlib.nullcontext) -> None:
        """Wait for one message: the step's end, a new need of memory, or a request for the machine, to have `alone`."""
        try:
            message = self._receive()
            if isinstance(message, Row):
                self.row, self.busy = message, False
            elif isinstance(message, int):
                self.memory_bytes = message
            else:
                with alone():
                    self._connection.send(_GO_ON)
                    self._receive()
        except TimeoutError:
            self._fail(f"no answer within {self.timeout:g} s")
        except (EOFError, ConnectionError):
            self._process.join()
            self._fail(f"the process died with status {self._process.exitcode}")
        if not self.active:
            self.close()  # Its memory, and a kernel that hangs, would be in the way of the others.

    def run(self, step: Step) -> None:
        self.start(step)
        while self.busy:
            self.attend()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Stop the process and its compilers. Neither its clock nor its time limit runs meanwhile."""
        start = time.monotonic()
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._suspended.value += time.monotonic() - start
            self._signal(signal.SIGCONT)

    def kill(self) -> None:
        """Tearing down a CUDA context is slow. This starts it, and `close` waits for it."""
        self._signal(signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.join()
        self.busy, self.memory_bytes, self._is_closed = False, 0, True
        self._connection.close()
        self._caches.cleanup()

    @property
    def _seconds_left(self) -> float:
        return max(0.0, self._deadline - self._clock())

    def _clock(self) -> float:
        return time.monotonic() - self._suspended.value

    def _receive(self) -> Row | int | str:
        if not self._connection.poll(self._seconds_left):
            raise TimeoutError
        return self._connection.recv()

    def _signal(self, number: int) -> None:
        if self._is_closed:  # Its number may be another process's by now.
            return
        for send in (os.kill, os.killpg):  # A process that has only just started does not lead its group yet.
            with contextlib.suppress(ProcessLookupError):
                send(self._process.pid, number)

    def _fail(self, reason: str) -> None:
        for measurement in self.row.measurements:
            measurement.failure = measurement.failure or reason


class _SharedHost(Host):
    def __init__(self, connection: Connection, suspended: c_double) -> None:
        self._connection, self._suspended, self._is_alone = connection, suspended, False

    def clock(self) -> float:
        while True:
            suspended, now = self._suspended.value, time.monotonic()
            if suspended == self._suspended.value:  # Or else it was suspended between the two readings.
                return now - suspended

    def reserve(self, memory_bytes: int) -> None:
        self._connection.send(memory_bytes)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        if self._is_alone:
            yield
            return
        self._connection.send(_MAY_I)
        self._connection.recv()
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False
            self._connection.send(_DONE)


def _serve(connection: Connection, trial: Trial, suspended: c_double, threads: int, variables: dict[str, str]) -> None:
    forking.lead_a_group()
    os.dup2(2, 1)  # Standard output is kept for the table.
    gc.freeze()  # A collection would copy every page that it shares with the server.
    multiprocessing.set_start_method("fork", force=True)  # Or tqdm's lock is a named one, which a kill would leak.
    forking.replace_environment(variables)
    torch.set_num_threads(threads)
    set_compile_threads(threads)
    trial.host = _SharedHost(connection, suspended)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            step: Step = connection.recv()
            with recording_failure(*trial.row.measurements):
                getattr(trial, step)()
                if step in ("prepare", "measure_errors"):
                    torch.cuda.empty_cache()
            connection.send(trial.row)
