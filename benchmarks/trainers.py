"""Whole steps of TRL's trainers, with and without opweld: `python -m opweld.benchmarks.trainers [SFT] [DPO] [GRPO]`."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from functools import partial

import torch

from opweld.benchmarks.harness import forking, hardware
from opweld.benchmarks.harness.schedule import Settings, run_races
from opweld.benchmarks.harness.scripts import parse_with_output
from opweld.benchmarks.harness.trainer_trials import RECIPES, trials_of
from opweld.benchmarks.reporting import results
from opweld.benchmarks.reporting.table import format_results

_TIMEOUT_SECONDS = 900


def _trainer(name: str) -> str:
    if name not in RECIPES:
        raise argparse.ArgumentTypeError(f"unknown trainer {name!r}")
    return name


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "trainers", metavar="TRAINER", nargs="*", type=_trainer, help=f"of {', '.join(RECIPES)} (default: all)"
    )
    parser.add_argument("--model", help="in place of each trainer's own")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="samples for each contender (default: 3)")
    arguments = parse_with_output(parser, argv)
    if arguments.rounds < 1:
        parser.error("--rounds must be positive")
    forking.start_server(["opweld.benchmarks.harness.model_imports"])
    device, races = torch.device(arguments.device), []
    machine = hardware.describe(device)
    for kind in arguments.trainers or RECIPES:
        recipe = dataclasses.replace(RECIPES[kind], model=arguments.model or RECIPES[kind].model)
        races.append(trials_of(kind, recipe, arguments.rounds, machine, device))
    settings = Settings(hardware.cores(), hardware.cores(), hardware.free_bytes(device), 1, _TIMEOUT_SECONDS)
    rows = list(run_races(races, settings, partial(print, file=sys.stderr)))
    if arguments.json:
        results.save(rows, arguments.json)
    print(format_results(rows))
    return int(any(row.failed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
