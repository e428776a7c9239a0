"""Time Hopper's large products with each candidate for their tiles: `python -m opweld.benchmarks.matmul_tiles`."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opweld.benchmarks.baselines import lineup_of
from opweld.benchmarks.baselines.entrants import OURS
from opweld.benchmarks.harness import hardware, timing
from opweld.benchmarks.harness.op_trials import precision_for
from opweld.benchmarks.reporting.table import markdown_table
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.gemm.dense import config
from opweld.custom_ops.runtime.launch import Launch, intercepted_launches
from opweld.custom_ops.runtime.overrides import overridden

_LARGEST = config.THROUGH_TMA[0]
CANDIDATES = (
    _LARGEST,
    replace(_LARGEST, num_stages=4),  # The result then leaves in two subtiles.
    replace(_LARGEST, group_m=8),
    replace(_LARGEST, num_stages=4, group_m=8),
    replace(_LARGEST, block_m=256, block_n=128, group_m=8),
    replace(_LARGEST, block_m=256, block_n=128, num_stages=4, group_m=8),
)
_WORKLOADS = ("matmul:gemm-4096", "matmul:gemm-8192", "matmul:gemm-8b-down", "matmul:tf32-8192", "fused_gate_up:T4096")
_ROUNDS = 5


def speedups(op_name: str, workload: str, device: torch.device) -> list[float]:
    """Of each candidate, over the first of the workload's baselines. All take turns."""
    arguments = CASES[op_name].workloads[workload](device)
    entrant = next(entrant for name, entrant in lineup_of(op_name, workload).items() if name != OURS)

    def record(call: timing.Call) -> timing.Call:
        return timing.capture(call, repeats=4) if device.type == "cuda" else call

    def with_tiles(tiles: config.Tiles) -> None:
        def plan(original: Callable[..., Any], gpu: Any, problem: Any, own: Any, may_split: bool) -> Any:
            return original(gpu, problem, tiles if own in config.THROUGH_TMA else own, may_split)

        # An intercepted call is never replayed, which would repeat another candidate's launch.
        with overridden(config, "_plan", plan), intercepted_launches(Launch.run):
            CASES[op_name].op(**arguments)

    with hardware.float32_precision(precision_for(workload)):
        calls = [record(partial(entrant(arguments), **arguments))]
        calls += [record(partial(with_tiles, tiles)) for tiles in CANDIDATES]
        rounds = [[timing.sample_device_seconds(call, device) for call in calls] for _ in range(_ROUNDS)]
    baseline, *ours = map(statistics.median, zip(*rounds, strict=True))
    return [baseline / seconds for seconds in ours]


def main(command: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=_WORKLOADS, metavar="OP:WORKLOAD")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the script out")
    arguments = parser.parse_args(command)
    chosen = [name.partition(":")[::2] for name in arguments.workloads]
    for op_name, workload in chosen:
        if op_name not in CASES or workload not in CASES[op_name].workloads:
            parser.error(f"there is no workload {op_name}:{workload}")
    columns = [speedups(op_name, workload, torch.device(arguments.device)) for op_name, workload in chosen]
    lines = [
        [str(tiles), *(f"{ratio:.3f}x" for ratio in ratios)]
        for tiles, *ratios in zip(CANDIDATES, *columns, strict=True)
    ]
    print(markdown_table(["Tiles", *arguments.workloads], lines))


if __name__ == "__main__":
    main()
