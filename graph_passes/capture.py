"""Decides on the sites that become ops before tracing, because Dynamo would unroll their loops or fix their lengths.

Code that stands in for such a site asks here while Dynamo traces it. A backend takes part by having a method
`rewrite_options(mode, options)`. Every other backend gets the site's own code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch

from opweld.graph_passes import policy
from opweld.graph_passes.compat.backend_internals import tracing_compiler
from opweld.graph_passes.compat.torch_internals import REWRITING, current_trace, is_tracing_a_transform
from opweld.graph_passes.report import Report

KINDS = ("sparse_attention", "ssm")
"""Those with sites that are replaced while Dynamo traces."""

_reports: WeakKeyDictionary[object, Report] = WeakKeyDictionary()


@torch.compiler.assume_constant_result
def is_for_us() -> bool:
    return REWRITING.is_on and hasattr(tracing_compiler()[0], "rewrite_options")


def captures(kind: str, source: str, device: torch.device, obstacle: Callable[[], str | None], sites: int = 1) -> bool:
    """Whether to call the op. `obstacle` gives the site's own reason not to, and is asked last."""
    compiler, arguments = tracing_compiler()
    if not (REWRITING.is_on and hasattr(compiler, "rewrite_options")):
        return False
    options = compiler.rewrite_options(arguments.get("mode"), arguments.get("options"))
    reason: str | None
    if kind in options.disabled:
        reason = policy.DISABLED
    elif is_tracing_a_transform():
        reason = "it is under a torch.func transform or forward-mode differentiation"
    else:
        reason = (None if options.policy == "always" else options.unfit_hardware(device)) or obstacle()
    if reason:
        for _ in range(sites):
            _report().add_declined(kind, source, reason)
    return not reason


def count(kind: str) -> None:
    """For a captured site that no rewrite will count."""
    if REWRITING.is_on:
        _report().add_fused(kind)


def has_declined(kind: str) -> bool:
    return REWRITING.is_on and any(site.kind == kind for site in _report().declined)


def source_of(function: object) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "unknown"


def hand_over(report: Report) -> None:
    """Adds the sites of the graph that is being compiled."""
    report.add(_reports.pop(current_trace(), Report()))


def shares_layers() -> bool:
    """Whether one layer's trace may stand for that of another."""
    compiler, arguments = tracing_compiler()
    return is_for_us() and compiler.rewrite_options(arguments.get("mode"), arguments.get("options")).shares_layers  # type: ignore[attr-defined]


@contextmanager
def noting(sites: Report) -> Iterator[None]:
    """Adds to `sites` those that are decided on in the block, for `repeat`."""
    report = _report()
    matched, fused, declined = report.matched.copy(), report.fused.copy(), len(report.declined)
    yield
    sites.add(Report(report.matched - matched, report.fused - fused, report.declined[declined:]))


def repeat(sites: Report) -> None:
    _report().add(sites)


def _report() -> Report:
    return _reports.setdefault(current_trace(), Report())
