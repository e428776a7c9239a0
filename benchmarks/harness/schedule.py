"""Prepare trials on every core, and time each row as soon as it is ready, with all other processes suspended."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from opweld.benchmarks.harness.timing import wait_until_idle
from opweld.benchmarks.harness.trial import Trial
from opweld.benchmarks.harness.worker import Worker
from opweld.benchmarks.reporting.results import Row

Race = Sequence[Trial]
"""The trials of one row. They are in memory together, and are timed in turns."""


@dataclass(frozen=True)
class Settings:
    cores: int
    processes: int
    """How many may be at work at once. One that is ready and waits for its row does not count."""
    memory_bytes: int
    rounds: int
    timeout: float
    measures_errors: bool = False
    profiles: bool = False


@dataclass(eq=False)
class _Heat:
    """One attempt at a race."""

    race: Race
    is_second: bool = False
    is_timed: bool = False
    workers: dict[int, Worker] = field(default_factory=dict)
    """By the trial's place in the race."""

    @property
    def memory_bytes(self) -> int:
        if self.is_second:
            return 2 * sum(trial.memory_bytes for trial in self.race)
        return sum(self.workers.get(place, trial).memory_bytes for place, trial in enumerate(self.race))

    @property
    def seconds(self) -> float:
        return max(trial.seconds for trial in self.race)

    @property
    def unstarted(self) -> list[int]:
        """Longest first."""
        places = [place for place, trial in enumerate(self.race) if place not in self.workers and _runs(trial)]
        return sorted(places, key=lambda place: -self.race[place].seconds)

    @property
    def is_ready(self) -> bool:
        return not self.unstarted and not any(worker.busy for worker in self.workers.values())

    @property
    def row(self) -> Row:
        rows = [self.workers.get(place, trial).row for place, trial in enumerate(self.race)]
        return dataclasses.replace(rows[0], measurements=[each for row in rows for each in row.measurements])

    @property
    def ran_out_of_memory(self) -> bool:
        return any("out of memory" in (each.failure or "") for each in self.row.measurements)


def run_races(races: Sequence[Race], settings: Settings, progress: Callable[[str], None]) -> Iterator[Row]:
    """Yield each row as soon as it is measured."""
    scheduler = _Scheduler(races, settings, progress)
    try:
        yield from scheduler.rows()
    finally:
        _close(worker for heat in scheduler.running for worker in heat.workers.values())


class _Scheduler:
    def __init__(self, races: Sequence[Race], settings: Settings, progress: Callable[[str], None]) -> None:
        self.settings, self.progress = settings, progress
        # Those that hold the most memory for the longest go first, and small ones fill the gaps.
        self.waiting = sorted(map(_Heat, races), key=lambda heat: heat.seconds * heat.memory_bytes, reverse=True)
        self.running: list[_Heat] = []
        self.is_shared = len(races) > 1
        at_once = min(settings.processes, sum(_runs(trial) for race in races for trial in race))
        self.threads = max(1, settings.cores // max(1, at_once))

    def rows(self) -> Iterator[Row]:
        while self.waiting or self.running:
            self._fill_cores()
            if heat := next(filter(self._deserves_more_memory, self.running), None):
                self.progress(f"{heat.row.name} ran out of memory beside other rows, and starts again with more")
                self._end(heat)
                self.waiting.insert(0, _Heat(heat.race, is_second=True))
            elif heat := next((heat for heat in self.running if heat.is_ready and heat.is_timed), None):
                yield heat.row
                self._end(heat)
            elif heat := next((heat for heat in self.running if heat.is_ready), None):
                self._time(heat)
            else:
                worker = Worker.with_news(self._busy())
                heat = next(heat for heat in self.running if worker in heat.workers.values())
                worker.attend(partial(self._alone, heat, worker))

    def _busy(self) -> list[Worker]:
        return [worker for heat in self.running for worker in heat.workers.values() if worker.busy]

    def _fill_cores(self) -> None:
        while len(self._busy()) < self.settings.processes:
            heat = next((heat for heat in self.running if heat.unstarted), None) or self._admit()
            if heat is None:
                return
            for place in heat.unstarted[:1]:
                trial = dataclasses.replace(heat.race[place], row=copy.deepcopy(heat.race[place].row))
                heat.workers[place] = Worker(trial, self.threads, self.settings.timeout)
                heat.workers[place].start("prepare")

    def _admit(self) -> _Heat | None:
        """The first race that fits, with memory for all its trials. One that never would gets the device alone."""
        free = self.settings.memory_bytes - sum(heat.memory_bytes for heat in self.running)
        heat = next((heat for heat in self.waiting if heat.memory_bytes <= free or not self.running), None)
        if heat:
            self.waiting.remove(heat)
            self.running.append(heat)
            self.progress(f"compiling {heat.row.name}")
        return heat

    def _deserves_more_memory(self, heat: _Heat) -> bool:
        return self.is_shared and not heat.is_second and heat.ran_out_of_memory

    @contextlib.contextmanager
    def _alone(self, heat: _Heat, spared: Worker | None = None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for worker in self._busy():
                if worker is not spared:
                    stack.enter_context(worker.suspended())
            wait_until_idle(heat.race[0].device)
            yield

    def _time(self, heat: _Heat) -> None:
        team = [worker for _, worker in sorted(heat.workers.items())]
        with self._alone(heat):
            for round_number in range(self.settings.rounds):
                for worker in reversed(team) if round_number % 2 else team:
                    worker.run("time_round")
            for worker in team if self.settings.measures_errors else ():
                worker.run("measure_errors")
        for worker in team if self.settings.profiles else ():
            worker.start("profile")
        heat.is_timed = True

    def _end(self, heat: _Heat) -> None:
        _close(heat.workers.values())
        self.running.remove(heat)


def _runs(trial: Trial) -> bool:
    return not all(measurement.is_out for measurement in trial.row.measurements)


def _close(workers: Iterable[Worker]) -> None:
    workers = list(workers)
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.close()
