import contextlib
from pathlib import Path

import pytest

from opweld.benchmarks.harness.schedule import Settings, plan_waves, run_races
from opweld.benchmarks.harness.worker import Worker
from tests.benchmarks.scripted_trial import ScriptedTrial, scripted

pytestmark = pytest.mark.no_device

SETTINGS = Settings(cores=1, processes=4, memory_bytes=1, rounds=3, timeout=600, last_steps=["profile"])


@pytest.fixture(autouse=True)
def workers_find_the_tests(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))


@pytest.mark.parametrize(
    ("processes", "memory_bytes", "expected"),
    [(8, 100, ["dcba"]), (4, 100, ["dc", "ba"]), (8, 10, ["da", "cb"]), (1, 1, ["d", "c", "b", "a"])],
)
def test_waves_respect_both_limits_and_keep_a_row_together(processes, memory_bytes, expected):
    races = [[scripted(name, size), scripted(name, size)] for size, name in enumerate("abcd", start=1)]
    waves = plan_waves(races, processes, memory_bytes)
    assert ["".join(race[0].row.name for race in wave) for wave in waves] == expected


def test_contenders_take_turns_in_alternating_order(local_workers, monkeypatch):
    turns = []
    monkeypatch.setattr(ScriptedTrial, "time_round", lambda trial: turns.append(trial.row.name))
    monkeypatch.setattr(ScriptedTrial, "profile", lambda trial: turns.append("profile"))
    list(run_races([[scripted("a"), scripted("b")]], SETTINGS, progress=print))
    assert turns == [*"abbaab", "profile", "profile"]


def test_a_failing_process_costs_only_its_own_result():
    (row,) = run_races([[scripted(fault="raise"), scripted(), scripted(fault="die")]], SETTINGS, progress=print)
    raised, sound, died = row.measurements
    assert raised.failure == "RuntimeError: no such kernel"
    assert died.failure == "the process died with status 7"
    assert (sound.failure, sound.samples) == (None, [1.0] * 3)

    (caches,) = {Path(kernel.name).parent for kernel in sound.kernels}
    assert caches.name.startswith("opweld-bench-")
    assert not caches.exists()


def test_a_process_that_hangs_is_given_up():
    with contextlib.closing(Worker(scripted(fault="hang"), threads=1, timeout=0.1)) as worker:
        worker.run("time_round")
    assert worker.row.measurements[0].failure == "no answer within 0.1 s"
