"""A trial that misbehaves on request. Worker processes import it, so it cannot live in a test module."""

import os
import threading
from dataclasses import dataclass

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


def scripted(name="work", memory_bytes=0, fault=None):
    row = Row("op", name, Machine("CPU", {}, 1.0), [Measurement(fault or "sound", ours=fault is None)])
    return ScriptedTrial(row, torch.device("cpu"), memory_bytes, fault)
