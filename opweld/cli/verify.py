"""`opweld verify`: check the kernels against their references on this machine's GPU."""

import argparse
import contextlib
import fnmatch
import importlib
import multiprocessing
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
import triton

from opweld.cli.arguments import Commands, add_count
from opweld.custom_ops.runtime.case import KERNEL_DTYPES
from opweld.custom_ops.runtime.interpreter_internals import INTERPRETER


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("verify", help="check the kernels against their references")
    parser.add_argument("patterns", nargs="*", metavar="OP", help="names or patterns, such as '*norm' (default: all)")
    add_count(parser, "--calls", "for each op", 12)
    add_count(parser, "--first", "the first call's number", 1)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu for Triton's interpreter")
    add_count(parser, "--jobs", "processes", 1)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    names, numbers = _select(arguments.patterns), range(arguments.first, arguments.first + arguments.calls)
    _check_usable(arguments.device)
    # The ops take turns. So processes seldom compile one kernel at once, and a run that is cut off has tried them all.
    calls, failures = [(name, number) for number in numbers for name in names], Counter[str]()
    with _mapping_in(arguments.jobs) as mapped:
        for (name, number), outcome in zip(calls, mapped(partial(_try_call, arguments.device), calls), strict=True):
            if outcome.report:
                failures[name] += 1
                print(outcome.report)
                print(f"    opweld verify {name} --first {number} --calls 1 --device {arguments.device}", flush=True)
            if outcome.is_fatal:
                return 1
            if name == names[-1]:
                print(f"calls {numbers[0]} to {number} are done, and {failures.total()} failed", file=sys.stderr)
    for name in names:
        print(f"{name}: {len(numbers) - failures[name]} of {len(numbers)} calls passed")
    return 1 if failures else 0


class _Outcome(NamedTuple):
    report: str = ""
    is_fatal: bool = False


def _try_call(device: str, which: tuple[str, int]) -> _Outcome:
    from opweld.custom_ops.cases import CASES
    from opweld.testing.drawing import SeededDraw, describe
    from opweld.testing.fuzzing import assert_sound

    name, number = which
    with triton.knobs.runtime.scope(), torch.cuda.device(-1 if device == "cpu" else device):
        triton.knobs.runtime.interpret = device == "cpu"
        draw = SeededDraw(f"{name} {number}", KERNEL_DTYPES[(number - 1) % len(KERNEL_DTYPES)], device)
        call = CASES[name].sample(draw)
        try:
            assert_sound(CASES[name], draw, call)
        except Exception as error:
            cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
            is_fatal = isinstance(error, torch.AcceleratorError) or "[CUDA]" in cause  # The second is Triton's.
            return _Outcome(f"FAILED {name}({describe(call)})\n    {cause}", is_fatal)
    return _Outcome()


@contextlib.contextmanager
def _mapping_in(processes: int) -> Iterator[Callable[..., Iterator[_Outcome]]]:
    if processes == 1:
        yield map
        return
    # CUDA does not survive a fork, and the processes already fill the cores.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def _select(patterns: Sequence[str]) -> list[str]:
    from opweld.custom_ops.cases import CASES

    for pattern in patterns:
        if not fnmatch.filter(CASES, pattern):
            raise ValueError(f"no op is called {pattern!r}: `opweld ops` lists them")
    return [name for name in CASES if any(fnmatch.fnmatch(name, each) for each in patterns or ["*"])]


def _check_usable(device: str) -> None:
    if not __debug__:
        raise ValueError("the checks are assertions, which Python's -O removes")
    if device == "cpu":
        importlib.import_module("numpy")  # Triton's interpreter needs it, and Triton does not install it.
        INTERPRETER.require()  # Otherwise each reference would be compared with itself.
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device not in (choices := ["cpu", *(["cuda", *gpus] if gpus else [])]):
        raise ValueError(f"there is no device {device!r} here: choose from {', '.join(choices)}")
