"""A trial that misbehaves on request. Worker processes import it, so it cannot live in a test module."""

import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from opweld.benchmarks.harness.trial import Trial
from opweld.benchmarks.reporting.results import Kernel, Machine, Measurement, Row


@dataclass
class ScriptedTrial(Trial):
    fault: str | None

    cold_caches = True

    def prepare(self):
        if self.fault == "raise":
            raise RuntimeError("no such kernel")

    def time_round(self):
        if self.fault == "die":
            os._exit(7)
        if self.fault == "hang":
            threading.Event().wait()
        self.row.measurements[0].samples.append(1.0)

    def profile(self):
        caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        self.row.measurements[0].kernels = [Kernel(os.environ[cache], 0.0, 0.0) for cache in caches]


def scripted(name="work", memory_bytes=0, fault=None, kind=ScriptedTrial, **fields):
    row = Row("op", name, Machine("CPU", {}, 1.0), [Measurement(fault or "sound", ours=fault is None)])
    return kind(row, torch.device("cpu"), memory_bytes, fault, **fields)


@dataclass
class Sleeper(ScriptedTrial):
    """Leaves its process's number in a folder, gives up its memory, and prepares until it is told to finish."""

    folder: Path

    def prepare(self):
        (self.folder / "draft").write_text(str(os.getpid()))
        (self.folder / "draft").rename(self.folder / "pid")
        start = self.host.clock()
        self.host.reserve(0)
        wait_for((self.folder / "finish").exists)
        self.row.measurements[0].compile_seconds = self.host.clock() - start


@dataclass
class Watcher(ScriptedTrial):
    """Fails unless the sleeper is suspended just when this should have the machine."""

    folder: Path

    def prepare(self):
        wait_for(lambda: not self._sleeper_is_suspended())
        with self.host.alone(), self.host.alone():
            wait_for(self._sleeper_is_suspended)
        wait_for(lambda: not self._sleeper_is_suspended())

    def time_round(self):
        wait_for(self._sleeper_is_suspended)
        (self.folder / "finish").touch()
        super().time_round()

    def _sleeper_is_suspended(self):
        status = Path("/proc", (self.folder / "pid").read_text(), "stat").read_text()
        return status.rpartition(")")[2].split()[0] == "T"


def wait_for(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError("it never happened")
