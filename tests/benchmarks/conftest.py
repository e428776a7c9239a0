import pytest

from opweld.benchmarks.harness import forking, schedule, timing
from opweld.benchmarks.harness.trial import recording_failure
from opweld.benchmarks.harness.worker import Worker


class LocalWorker(Worker):
    """Runs its trial in the test's process, which sees the test's patches and has torch imported already."""

    def __init__(self, trial, threads, timeout):
        self.trial, self.row, self.memory_bytes, self.busy = trial, trial.row, trial.memory_bytes, False

    def start(self, step):
        if self.active:
            with recording_failure(*self.row.measurements):
                getattr(self.trial, step)()

    def kill(self):
        pass

    def close(self):
        pass


@pytest.fixture
def local_workers(monkeypatch):
    monkeypatch.setattr(forking, "start_server", lambda modules: None)
    monkeypatch.setattr(schedule, "Worker", LocalWorker)
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-4)
