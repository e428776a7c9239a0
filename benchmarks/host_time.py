"""The host's time for one eager `rms_norm` call, beside its baselines': `python -m opweld.benchmarks.host_time`."""

import argparse
from functools import partial

import torch

from opweld.benchmarks.baselines import lineup_of
from opweld.benchmarks.harness.timing import medians_in_turns, wall_seconds
from opweld.benchmarks.reporting.table import format_seconds, markdown_table
from opweld.custom_ops.runtime.case import Arguments, normal
from opweld.functional import rms_norm

# Few enough for the device's queue to hold them all, so that the host never waits.
CALLS = 200
ROUNDS = 25


def measure(device: torch.device, training: bool, rounds: int = ROUNDS) -> dict[str, float]:
    """Median seconds by contender, for one token's row. In `training` the call also records itself for backward."""
    x, weight = (normal(device, *shape).requires_grad_(training) for shape in ((1, 4096), (4096,)))
    arguments: Arguments = {"x": x, "weight": weight, "eps": 1e-6}
    baselines = {name: entrant for name, entrant in lineup_of("rms_norm", "").items() if name in ("ATen", "Liger")}
    functions = {"opweld": rms_norm} | {name: entrant(arguments) for name, entrant in baselines.items()}
    calls = {name: partial(function, *arguments.values()) for name, function in functions.items()}
    with torch.set_grad_enabled(training):
        return medians_in_turns(calls, lambda call: wall_seconds(call, CALLS, device, waits=False), rounds)


def report(device: torch.device, rounds: int = ROUNDS) -> str:
    inference, training = (measure(device, training, rounds) for training in (False, True))
    lines = [[name, format_seconds(inference[name]), format_seconds(training[name])] for name in inference]
    return markdown_table(["rms_norm", "Without gradients", "With gradients"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    print(f"Host time of one call on {torch.cuda.get_device_name()}\n\n{report(torch.device('cuda'))}")


if __name__ == "__main__":
    main()
