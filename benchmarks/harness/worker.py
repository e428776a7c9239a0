"""Run a trial in a process of its own, so that compilation is parallel and a crash or a hang costs only that trial."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Literal

import torch

from opweld.benchmarks.harness.trial import Trial, recording_failure

Step = Literal["prepare", "time_round", "measure_errors", "profile"]


class Worker:
    """The parent's handle on one process. `row` is the trial's row as of the last finished step."""

    def __init__(self, trial: Trial, threads: int, timeout: float) -> None:
        self.row = trial.row
        self.timeout = timeout
        self._deadline = 0.0
        self._caches = tempfile.TemporaryDirectory(prefix="opweld-bench-", ignore_cleanup_errors=True)
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(threads), "OMP_NUM_THREADS": str(threads)}
        if trial.cold_caches:
            environment["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(self._caches.name, "inductor")
            environment["TRITON_CACHE_DIR"] = os.path.join(self._caches.name, "triton")
        self._connection, child = multiprocessing.Pipe()
        with child:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child.fileno())],
                env=os.environ | environment,
                pass_fds=[child.fileno()],
                stdout=sys.__stderr__,  # Standard output is kept for the table.
            )
        self._connection.send(trial)

    @property
    def active(self) -> bool:
        """Whether any of its contenders is still in the race."""
        return not all(measurement.failure for measurement in self.row.measurements)

    def start(self, step: Step) -> None:
        self._deadline = time.monotonic() + self.timeout
        if self.active:
            with contextlib.suppress(ConnectionError):  # `finish` reports the dead process.
                self._connection.send(step)

    def finish(self) -> None:
        """Wait for the step that was started."""
        if not self.active:
            return
        try:
            if self._connection.poll(max(0.0, self._deadline - time.monotonic())):
                self.row = self._connection.recv()
            else:
                self._fail(f"no answer within {self.timeout:g} s")
        except (EOFError, ConnectionError):
            self._fail(f"the process died with status {self._process.wait()}")
        if not self.active:
            self.close()  # Its memory, and a kernel that hangs, would be in the way of the others.

    def run(self, step: Step) -> None:
        self.start(step)
        self.finish()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._caches.cleanup()

    def _fail(self, reason: str) -> None:
        for measurement in self.row.measurements:
            measurement.failure = measurement.failure or reason


def _serve(connection: Connection) -> None:
    trial: Trial = connection.recv()
    while True:
        step: Step = connection.recv()
        with recording_failure(*trial.row.measurements):
            getattr(trial, step)()
            if step in ("prepare", "measure_errors"):
                torch.cuda.empty_cache()
        connection.send(trial.row)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
