"""Holds tiny models to eager, and counts their fused sites: `python -m opweld.benchmarks.architectures`."""

import argparse
import contextlib
import functools
import multiprocessing
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from opweld.benchmarks.accuracy.census import KINDS, counting_sites
from opweld.benchmarks.accuracy.errors import gradients_for
from opweld.benchmarks.accuracy.tiny_architectures import GROUPS, NoSuchAttention, inputs_for, library_of, tiny_model
from opweld.benchmarks.reporting.table import markdown_table
from opweld.graph_passes.compat.torch_internals import tree_leaves, without_recompile_limit
from opweld.graph_passes.driver import rewrite
from opweld.graph_passes.options import Options
from opweld.graph_passes.report import Report

ATTENTIONS = ("sdpa", "eager")
TOLERANCE = 2e-5
_ATTENTION = ("attention", "sparse_attention")
RESULTS_FOLLOW = "A cell holds sites / matched / fused.\n"


@dataclass
class Outcome:
    name: str
    attention: str
    sites: Counter[str] = field(default_factory=Counter)
    report: Report = field(default_factory=Report)
    error: float = 0.0
    crash: str = ""

    @property
    def failure(self) -> str:
        return self.crash or ("" if self.error <= TOLERANCE else f"differs by {self.error:.0e}")

    def counts(self, kind: str) -> tuple[int, int, int]:
        """Sites, matched and fused."""
        kinds = _ATTENTION if kind == "attention" else (kind,)
        matched, fused = (sum(count[each] for each in kinds) for count in (self.report.matched, self.report.fused))
        return self.sites[kind], matched, fused


class _Backend:
    """Fuses all that it can, and runs the graph without generating code."""

    def __init__(self, total: Report, functionalize: bool) -> None:
        self.total, self.functionalize = total, functionalize

    def rewrite_options(self, *_: Any) -> Options:
        return Options.parse(options={"opweld.policy": "always"})

    def __call__(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        report = rewrite(module, self.rewrite_options())
        compiled = torch._dynamo.lookup_backend("aot_eager")(module, inputs) if self.functionalize else module.forward

        # After a graph break one graph may serve several layers, so it counts each time that it runs.
        def run(*args: Any) -> Any:
            self.total.matched += report.matched
            self.total.fused += report.fused
            self.total.declined += report.declined
            return compiled(*args)

        return run


def try_architecture(name: str, attention: str, functionalize: bool) -> Outcome:
    model, outcome = tiny_model(name, attention), Outcome(name, attention)
    inputs = inputs_for(name, model)
    with counting_sites(model) as outcome.sites:
        expected = _observe(model, model, inputs)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=_Backend(outcome.report, functionalize), dynamic=False)
    try:
        with without_recompile_limit():
            actual = _observe(compiled, model, inputs)
            inferred = _infer(torch.compile(model, backend=_Backend(Report(), functionalize), dynamic=False), inputs)
        pairs = ([*actual, inferred], [*expected, _infer(model, inputs)])
        outcome.error = torch.stack(list(map(_worst_error, *pairs))).max().item()
    except Exception as crash:
        traceback.print_exc()
        outcome.crash = type(crash).__name__
    return outcome


def _observe(call: Callable[..., Any], model: Any, inputs: dict[str, Any]) -> list[Sequence[Tensor]]:
    """The outputs, and the gradients of all parameters."""
    outputs = [leaf for leaf in tree_leaves(call(**inputs)) if isinstance(leaf, Tensor)]
    roots = [output for output in outputs if output.requires_grad]
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [outputs, torch.autograd.grad(roots, parameters, gradients_for(roots), materialize_grads=True)]


@torch.no_grad()
def _infer(call: Callable[..., Any], inputs: dict[str, Any]) -> Sequence[Tensor]:
    """Several rewrites are for inference alone."""
    return [leaf for leaf in tree_leaves(call(**inputs)) if isinstance(leaf, Tensor)]


def _worst_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """In the 2-norm. A tensor that is zero but for rounding, as a key bias's gradient is, takes the others' scale."""
    pairs = [(a.detach().double(), e.detach().double()) for a, e in zip(actual, expected, strict=True)]
    distances, sizes = torch.tensor([((a - e).norm(), e.norm()) for a, e in pairs]).T
    return (distances / sizes.clamp_min(0.01 * sizes.max())).max()


def format_outcomes(outcomes: Sequence[Outcome]) -> str:
    """Three tables: the totals, each run, and the reasons for declined sites."""
    totals = []
    for kinds, label in [*(([kind], kind) for kind in KINDS), (KINDS, "all")]:
        # A match that the census has no site for must not make up for a miss elsewhere.
        counts = [[min(n, each.sites[kind]) for n in each.counts(kind)] for each in outcomes for kind in kinds]
        sites, *found = map(sum, zip(*counts, strict=True))
        totals.append([label, str(sites), *(f"{n} ({n / sites:.1%})" if sites else "0" for n in found)])
    runs = [
        [each.name, GROUPS[each.name], each.attention, *(_cell(each.counts(kind)) for kind in KINDS), _verdict(each)]
        for each in outcomes
    ]
    counted = {*KINDS, *_ATTENTION}
    declined = {(each.name, s.kind, s.reason) for each in outcomes for s in each.report.declined if s.kind in counted}
    tables = [
        markdown_table(["Kind", "Sites", "Matched", "Fused"], totals),
        markdown_table(["Architecture", "Group", "Run with", "Attention", "Norm", "MoE", "Error"], runs),
    ]
    if declined:
        tables.append(markdown_table(["Architecture", "Declined", "Reason"], sorted(declined)))
    return "\n\n".join(tables)


def _cell(counts: Sequence[int]) -> str:
    return " / ".join(map(str, counts)) if any(counts) else ""


def _verdict(outcome: Outcome) -> str:
    return f"**{outcome.failure}**" if outcome.failure else f"{outcome.error:.0e}"


def _try_each_attention(name: str, functionalize: bool) -> list[Outcome]:
    outcomes = []
    for attention in ATTENTIONS:
        with contextlib.suppress(NoSuchAttention):
            outcomes.append(try_architecture(name, attention, functionalize))
            print(f"{name}, {attention}: {_verdict(outcomes[-1])}", file=sys.stderr)
    return outcomes


def _try_all(names: Sequence[str], functionalize: bool, jobs: int) -> list[Outcome]:
    attempt = functools.partial(_try_each_attention, functionalize=functionalize)
    if jobs == 1:
        return [outcome for name in names for outcome in attempt(name)]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return [outcome for outcomes in pool.map(attempt, names) for outcome in outcomes]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all of them")
    parser.add_argument("--functionalize", action="store_true", help="run the graphs through AOTAutograd too")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes to run them in")
    parser.add_argument("--page", type=Path, help="also replace the results at the end of this page")
    options = parser.parse_args(arguments)
    names = options.names or list(GROUPS)
    if unknown := [name for name in names if name not in GROUPS]:
        parser.error(f"there is no tiny {unknown[0]!r}: choose from {', '.join(GROUPS)}")
    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}, but must be 1 or more")
    if options.page and not (options.page.is_file() and RESULTS_FOLLOW in options.page.read_text()):
        parser.error(f"{options.page} is not a page with the line {RESULTS_FOLLOW.strip()!r}")
    libraries = list(dict.fromkeys(["torch", *map(library_of, names)]))
    if missing := [library for library in libraries if not find_spec(library)]:
        parser.error(f"{missing[0]} is not installed: install it, or name only other libraries' architectures")

    outcomes = _try_all(names, options.functionalize, options.jobs)
    *others, last = (f"{library} {version(library)}" for library in libraries)
    heading = f"{len(names)} architectures in {len(outcomes)} runs, with {', '.join(others)} and {last}."
    print(results := f"{heading}\n\n{format_outcomes(outcomes)}")
    if options.page:
        options.page.write_text(f"{options.page.read_text().partition(RESULTS_FOLLOW)[0]}{RESULTS_FOLLOW}\n{results}\n")
    return int(any(outcome.failure for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
