import contextlib
import dataclasses
import time
from pathlib import Path

import pytest
import torch

from opweld.benchmarks.harness import forking
from opweld.benchmarks.harness.schedule import Settings, run_races
from opweld.benchmarks.harness.worker import Worker
from tests.benchmarks.scripted_trial import ScriptedTrial, Sleeper, Watcher, scripted, wait_for

SETTINGS = Settings(cores=1, processes=4, memory_bytes=1, rounds=3, timeout=600, profiles=True)


@pytest.fixture(autouse=True, scope="module")
def fork_server():
    forking.start_server(["opweld.benchmarks.harness.model_imports"])


def events_of(races, **settings):
    """A capital for each row that starts, and a small letter for each that is timed."""
    events = []
    for row in run_races(
        races, dataclasses.replace(SETTINGS, **settings), lambda text: events.append(text[-1].upper())
    ):
        events.append(row.name)
    return "".join(events)


@pytest.mark.parametrize(("memory_bytes", "expected"), [(100, "DCBAdcba"), (10, "DAdCaBcb"), (1, "DdCcBbAa")])
def test_the_largest_rows_start_first_and_small_ones_fill_the_memory(memory_bytes, expected, local_workers):
    races = [[scripted(name, size, seconds=1)] * 2 for size, name in enumerate("abcd", start=1)]
    assert events_of(races, memory_bytes=memory_bytes, profiles=False) == expected


def test_a_row_that_ran_out_of_memory_beside_others_gets_one_more_try(local_workers, monkeypatch):
    shortages = {"a": 1, "b": 5}

    def prepare(trial):
        shortages[trial.row.name] -= 1
        if shortages[trial.row.name] >= 0:
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(ScriptedTrial, "prepare", prepare)
    rows = run_races([[scripted("a")], [scripted("b")]], dataclasses.replace(SETTINGS, profiles=False), progress=print)
    assert {row.name: row.failed for row in rows} == {"a": False, "b": True}
    assert shortages == {"a": -1, "b": 3}


def test_others_are_suspended_while_a_trial_tunes_and_while_a_row_is_timed(tmp_path):
    """The watcher fits only once the sleeper has given up its memory, and is timed while that still prepares."""
    sleeper = scripted("sleeper", 1, kind=Sleeper, folder=tmp_path, seconds=9)
    rows = list(run_races([[scripted("watcher", 1, kind=Watcher, folder=tmp_path)], [sleeper]], SETTINGS, print))
    assert {row.name: row.measurements[0].failure for row in rows} == {"watcher": None, "sleeper": None}


def test_suspended_time_counts_neither_as_compiling_nor_against_the_limit(tmp_path, monkeypatch):
    with contextlib.closing(Worker(scripted(kind=Sleeper, folder=tmp_path), threads=1, timeout=600)) as worker:
        worker.start("prepare")
        worker.attend()
        with worker.suspended():  # For an hour, by the parent's clock.
            monotonic = time.monotonic
            monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 3600)
            (tmp_path / "finish").touch()
        worker.attend()
    (measurement,) = worker.row.measurements
    assert measurement.failure is None
    assert measurement.compile_seconds < -3000


def test_a_run_that_is_abandoned_leaves_no_process(tmp_path):
    rows = run_races([[scripted(kind=Sleeper, folder=tmp_path)], [scripted("quick")]], SETTINGS, print)
    assert next(rows).name == "quick"
    wait_for((tmp_path / "pid").exists)
    rows.close()
    assert not Path("/proc", (tmp_path / "pid").read_text()).exists()


def test_a_contender_that_cannot_run_gets_no_process_and_stays_in_its_row():
    absent = scripted(fault="die")
    absent.row.measurements[0].not_run = "it needs a package"
    rows = list(run_races([[scripted(), absent], [absent]], SETTINGS, print))
    assert sorted([each.timed for each in row.measurements] for row in rows) == [[False], [True, False]]
    assert not any(row.failed for row in rows)


@pytest.mark.gpu
def test_a_forked_process_can_use_the_gpu():
    assert forking.context_for(torch.device("cuda")).get_start_method() == "forkserver"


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
