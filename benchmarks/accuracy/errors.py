"""How far an op and plain torch each are from the op's reference in float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.benchmarks.baselines.entrants import Function
from opweld.benchmarks.reporting.results import Errors
from opweld.custom_ops.runtime.case import Arguments, OpCase
from opweld.testing.accuracy import in_float64, results_of


def errors_of(case: OpCase, arguments: Arguments, backward: bool) -> Errors:
    """Of the outputs and what the op writes in place, or else of the gradients."""
    exact = _results(case, case.reference, in_float64(arguments, case.stored), backward)
    # Indices and codes jump at a near tie, so they count only for an op that has nothing else.
    exact = {name: result for name, result in exact.items() if result.dtype == torch.float64} or exact

    def error_of(function: Function) -> float:
        results = _results(case, function, arguments, backward)
        return torch.stack([_relative_error(results[name], result) for name, result in exact.items()]).max().item()

    return Errors(ours=error_of(case.op), torch=error_of(case.reference))


def gradients_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same random values for every contender and dtype, each in its outputs' layout so that none has to copy."""
    torch.manual_seed(1)
    values = (torch.randn(output.shape, device=output.device).bfloat16() for output in outputs)
    return [torch.empty_like(output).copy_(each) for output, each in zip(outputs, values, strict=True)]


def _results(case: OpCase, function: Function, arguments: Arguments, backward: bool) -> dict[str, Tensor]:
    results = results_of(function, case, arguments, backward, gradients_for)
    return {name: result for name, result in results.items() if name.startswith("gradient") == backward}


def _relative_error(actual: Tensor, exact: Tensor) -> Tensor:
    """In the L2 norm. An infinity that both have, such as a masked row's log-sum-exp, is no error."""
    actual, exact = actual.double(), exact.double()
    distance = (actual - exact).masked_fill_(actual == exact, 0).norm()
    return distance / exact.nan_to_num(0, 0, 0).norm().clamp_min(torch.finfo(torch.float64).tiny)
