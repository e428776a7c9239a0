"""`opweld verify`: check the kernels against their references on this machine's card."""

import argparse
import contextlib
import fnmatch
from collections.abc import Iterator, Sequence

import torch
import triton

from opweld.cli.arguments import Commands, positive_int
from opweld.custom_ops.runtime.case import KERNEL_DTYPES, Arguments, OpCase


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("verify", help="check the kernels against their references")
    parser.add_argument("patterns", nargs="*", metavar="OP", help="names or patterns, such as '*norm' (default: all)")
    parser.add_argument("--calls", type=positive_int, default=12, metavar="N", help="for each op (default: 12)")
    parser.add_argument(
        "--first", type=positive_int, default=1, metavar="N", help="the first call's number (default: 1)"
    )
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu for Triton's interpreter")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from opweld.verification.drawing import SeededDraw, describe

    cases, numbers, failures = _select(arguments.patterns), range(arguments.first, arguments.first + arguments.calls), 0
    with _running_kernels_on(arguments.device):
        for case in cases:
            before = failures
            for number in numbers:
                dtype = KERNEL_DTYPES[(number - 1) % len(KERNEL_DTYPES)]
                call = case.sample(SeededDraw(f"{case.name} {number}", dtype, arguments.device))
                try:
                    _check(case, call, arguments.device)
                except Exception as error:
                    failures += 1
                    print(f"FAILED {case.name}({describe(call)})\n    {type(error).__name__}: {error}")
                    print(f"    opweld verify {case.name} --first {number} --calls 1 --device {arguments.device}")
                    if isinstance(error, torch.AcceleratorError):
                        return 1
            print(f"{case.name}: {len(numbers) - (failures - before)} of {len(numbers)} calls passed", flush=True)
    return 1 if failures else 0


def _check(case: OpCase, call: Arguments, device: str) -> None:
    from opweld.verification.accuracy import assert_meets_contract, with_values
    from opweld.verification.capture import assert_replays

    if device != "cpu":  # First, so that the graph is captured cold.
        assert_replays(case, with_values(call, lambda name, tensor: tensor))
    assert_meets_contract(case, call)


def _select(patterns: Sequence[str]) -> list[OpCase]:
    from opweld.custom_ops.cases import CASES

    for pattern in patterns:
        if not fnmatch.filter(CASES, pattern):
            raise ValueError(f"no op is called {pattern!r}: `opweld ops` lists them")
    return [case for name, case in CASES.items() if any(fnmatch.fnmatch(name, each) for each in patterns or ["*"])]


@contextlib.contextmanager
def _running_kernels_on(device: str) -> Iterator[None]:
    if not __debug__:
        raise ValueError("the checks are assertions, which Python's -O removes")
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device not in (choices := ["cpu", *(["cuda", *cards] if cards else [])]):
        raise ValueError(f"there is no device {device!r} here: choose from {', '.join(choices)}")
    with triton.knobs.runtime.scope(), torch.cuda.device(-1 if device == "cpu" else device):
        triton.knobs.runtime.interpret = device == "cpu"
        yield
