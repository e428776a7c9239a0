"""Prepare trials in parallel, in waves that fit the machine, then time them one at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from opweld.benchmarks.harness.trial import Trial
from opweld.benchmarks.harness.worker import Step, Worker
from opweld.benchmarks.reporting.results import Row

Race = Sequence[Trial]
"""The trials of one row. They share a wave, so that they compile under the same load and are timed in turns."""


@dataclass(frozen=True)
class Settings:
    cores: int
    processes: int
    memory_bytes: int
    rounds: int
    timeout: float
    last_steps: Sequence[Step] = ()
    """What each trial does after the timing."""


def plan_waves(races: Sequence[Race], processes: int, memory_bytes: int) -> list[list[Race]]:
    """Pack the races, largest first. One that exceeds a limit by itself gets a wave to itself."""
    waves: list[list[Race]] = []
    for race in sorted(races, key=_memory_bytes, reverse=True):
        for wave in waves:
            trials = [trial for each in (*wave, race) for trial in each]
            if len(trials) <= processes and _memory_bytes(trials) <= memory_bytes:
                wave.append(race)
                break
        else:
            waves.append([race])
    return waves


def run_races(races: Sequence[Race], settings: Settings, progress: Callable[[str], None]) -> Iterator[Row]:
    """Yield each row as soon as it is measured."""
    waves = plan_waves(races, settings.processes, settings.memory_bytes)
    for number, wave in enumerate(waves, start=1):
        progress(f"wave {number} of {len(waves)}: compiling " + ", ".join(race[0].row.name for race in wave))
        threads = max(1, settings.cores // sum(map(len, wave)))
        teams = [[Worker(trial, threads, settings.timeout) for trial in race] for race in wave]
        workers = [worker for team in teams for worker in team]
        try:
            for worker in workers:
                worker.start("prepare")
            for ready, worker in enumerate(workers, start=1):
                worker.finish()
                progress(f"{ready} of {len(workers)} processes ready")
            for team in teams:
                yield _time_in_turns(team, settings)
        finally:
            with ThreadPoolExecutor(len(workers)) as pool:  # Tearing down a CUDA context is slow.
                list(pool.map(lambda worker: worker.close(), workers))


def _time_in_turns(team: Sequence[Worker], settings: Settings) -> Row:
    for round_number in range(settings.rounds):
        for worker in reversed(team) if round_number % 2 else team:
            worker.run("time_round")
    for step in settings.last_steps:
        for worker in team:
            worker.run(step)
    return dataclasses.replace(team[0].row, measurements=[each for worker in team for each in worker.row.measurements])


def _memory_bytes(trials: Sequence[Trial]) -> int:
    return sum(trial.memory_bytes for trial in trials)
