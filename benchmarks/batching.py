"""Many requests at once, on the engine and beside it: `python -m opweld.benchmarks.batching [ROW...]`."""

import argparse
import dataclasses
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

import torch

from opweld.benchmarks.harness import forking, hardware
from opweld.benchmarks.harness.loads import KINDS, Event, Way, select
from opweld.benchmarks.harness.schedule import Race, Settings, run_races
from opweld.benchmarks.harness.scripts import parse_with_output
from opweld.benchmarks.reporting import results
from opweld.benchmarks.reporting.results import Row
from opweld.benchmarks.reporting.table import markdown_table

_USABLE_MEMORY = 0.9
_HEADER = ["Row", "Contender", "Time, ms", "Tokens/s", "Time over the first's", "Rounds", "Warm-up, s", "Note"]


def _lines(row: Row, event: Event) -> Iterator[list[str]]:
    first = next((each for each in row.measurements if each.contender == event.entrants[0].name and each.timed), None)
    for each in row.measurements:
        times = ["", "", ""]
        if each.timed:
            ratio = f"{each.seconds / first.seconds:.2f}x" if first else ""
            times = [f"{1e3 * each.seconds:,.2f}", f"{event.load.tokens_out / each.seconds:,.0f}", ratio]
        warm_up = "" if each.compile_seconds is None else f"{each.compile_seconds:.0f}"
        yield [row.name, each.contender, *times, str(len(each.samples)), warm_up, each.failure or each.not_run or ""]


def _table(rows: Mapping[str, Row], events: Mapping[str, Event]) -> str:
    return markdown_table(
        _HEADER, [line for name in events if name in rows for line in _lines(rows[name], events[name])]
    )


def _fitting(race: Race, memory_bytes: int) -> list[Race]:
    """Contenders that cannot be in memory together are timed one after the other."""
    return [race] if sum(trial.memory_bytes for trial in race) <= memory_bytes else [[trial] for trial in race]


def _joined(earlier: Row | None, row: Row, event: Event) -> Row:
    order = [entrant.name for entrant in event.entrants]
    measurements = [*(earlier.measurements if earlier else ()), *row.measurements]
    return dataclasses.replace(row, measurements=sorted(measurements, key=lambda each: order.index(each.contender)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", metavar="ROW", nargs="*", help=f"KIND or MODEL:KIND, of {', '.join(KINDS)} (default: all)")
    add("--without", action="append", default=[], choices=[way.value for way in Way], help="leave these contenders out")
    add("--limit", type=float, default=15, metavar="SECONDS", help="of timing, for each contender (default: 15)")
    add("--rounds", type=int, default=3, metavar="N", help="the most samples for each contender (default: 3)")
    add("--jobs", type=int, default=hardware.cores(), metavar="N", help="processes that compile at once")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for a process to answer (default: 600)")
    add("--profile", action="store_true", help="record the engine's kernels in the JSON")
    return parser


def _events(arguments: argparse.Namespace) -> dict[str, Event]:
    events = {}
    for event in (event for selector in arguments.rows or KINDS for event in select(selector)):
        if entrants := tuple(each for each in event.entrants if each.way.value not in arguments.without):
            events[event.name] = dataclasses.replace(event, entrants=entrants)
    if not events:
        raise ValueError("no contender is left")
    return events


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_with_output(parser := _parser(), argv)
    if min(arguments.limit, arguments.rounds, arguments.jobs, arguments.timeout) <= 0:
        parser.error("--limit, --rounds, --jobs and --timeout must be positive")
    device, start = torch.device(arguments.device), time.monotonic()
    try:
        events = _events(arguments)
        forking.start_server([f"opweld.benchmarks.harness.{name}" for name in ("model_imports", "load_trials")])
        from opweld.benchmarks.harness.load_trials import trials_of  # while the server imports it too

        machine = hardware.describe(device)
        races = [trials_of(event, machine, device, arguments.limit) for event in events.values()]
    except (OSError, ValueError) as error:
        parser.error(str(error))

    def progress(message: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {message}", file=sys.stderr, flush=True)

    memory = int(_USABLE_MEMORY * hardware.free_bytes(device))
    settings = Settings(
        hardware.cores(), arguments.jobs, memory, arguments.rounds, arguments.timeout, profiles=arguments.profile
    )
    rows: dict[str, Row] = {}
    for row in run_races([part for race in races for part in _fitting(race, memory)], settings, progress):
        rows[row.name] = _joined(rows.get(row.name), row, events[row.name])
        progress(f"timed {row.name}\n{_table({row.name: rows[row.name]}, events)}")
        if arguments.json:
            results.save(rows.values(), arguments.json)
    print(f"{machine}\n\n{_table(rows, events)}")
    return int(any(each.ours and each.failure for row in rows.values() for each in row.measurements))


if __name__ == "__main__":
    sys.exit(main())
