"""Running an op, its reference and the reference in float64, to hold the op to the accuracy contract."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.runtime.case import Arguments, OpCase
from opweld.custom_ops.runtime.registration import as_tuple
from opweld.testing.bounds import Results, Trial, assert_within_bounds
from opweld.testing.dispatch_internals import PoisonedAllocations, RoundedTerms

_ROUNDED_RUNS, _VARIANTS = 4, 16


def poisoned_allocations() -> AbstractContextManager[Any]:
    """Outputs and scratch start out as NaN (integers as a huge value), so that what a kernel fails to write shows."""
    return PoisonedAllocations()


def in_float64(arguments: Arguments, stored: Sequence[str] = ()) -> Arguments:
    def widen(value: Any) -> Any:
        if torch.is_tensor(value) and value.is_floating_point():
            return value.double()
        return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value

    return {name: value if name in stored else widen(value) for name, value in arguments.items()}


def with_gradients(case: OpCase, arguments: Arguments) -> Arguments:
    """Leaves with the same strides, for the arguments that have a gradient."""
    if any(arguments.get(name) is not None for name in case.frozen_by):
        return arguments
    return arguments | {name: arguments[name].detach().requires_grad_() for name in case.leaves_in(arguments)}


def _cotangents_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    """They depend only on the shapes, and are exact in every dtype."""
    generator = torch.Generator().manual_seed(1 << 20)  # No input has this seed.
    return [
        (torch.randn(out.shape, generator=generator) * 16).round().div(16).to(out, non_blocking=True) for out in outputs
    ]


def results_of(
    function: Callable[..., Any],
    case: OpCase,
    arguments: Arguments,
    differentiate: bool,
    cotangents_for: Callable[[Sequence[Tensor]], list[Tensor]] = _cotangents_for,
) -> dict[str, Tensor]:
    """Outputs and gradients by name. What the op mutates is copied first, and counts among the outputs."""
    arguments = with_gradients(case, arguments) if differentiate else arguments
    written = with_values({name: arguments.get(name) for name in case.mutates}, lambda name, tensor: tensor)
    returned = as_tuple(function(**arguments | written))
    outputs = dict(enumerate((*(case.decode(*returned) if case.decode else returned), *written.values())))
    results = {
        f"output {index}": output
        for index, output in outputs.items()
        if output is not None and output.numel() and index not in case.private_outputs
    }
    varying = [output for output in results.values() if output.requires_grad]
    leaves = {name: value for name, value in arguments.items() if torch.is_tensor(value) and value.requires_grad}
    if varying:
        grads = torch.autograd.grad(varying, list(leaves.values()), cotangents_for(varying), materialize_grads=True)
        results |= {f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {name: result.detach() for name, result in results.items()}


def assert_accurate(name: str, ours: Tensor, eager: Tensor, exact: Tensor | Callable[[], Tensor]) -> None:
    """Given the function that computes `exact`, it can size the terms. Otherwise they must not cancel."""
    if isinstance(exact, Tensor):
        assert_within_bounds([Trial({name: (ours, eager, exact)})])
    else:
        assert_within_bounds([Trial({name: (ours, eager, exact())}, with_rounded_terms(lambda: {name: exact()}))])


def three_results(case: OpCase, arguments: Arguments, differentiate: bool) -> Results:
    with poisoned_allocations():
        ours = results_of(case.op, case, arguments, differentiate)
    eager = results_of(case.reference, case, arguments, differentiate)
    exact = exact_results(case, arguments, differentiate)
    assert ours.keys() == exact.keys()
    return {name: (ours[name], eager[name], exact[name]) for name in ours}


def exact_results(case: OpCase, arguments: Arguments, differentiate: bool) -> dict[str, Tensor]:
    return results_of(case.reference, case, in_float64(arguments, case.stored), differentiate)


def with_rounded_terms(
    exact: Callable[[], dict[str, Tensor]], backward_sums: bool = False
) -> Callable[[torch.dtype], dict[str, Tensor]]:
    """`Trial.rounded`, for a computation in float64."""

    def run(dtype: torch.dtype, salt: int) -> dict[str, Tensor]:
        with RoundedTerms(dtype, salt, backward_sums):
            return exact()

    @cache
    def rounded(dtype: torch.dtype) -> dict[str, Tensor]:
        runs = [run(dtype, salt) for salt in range(_ROUNDED_RUNS)]
        return {name: torch.stack([results[name] for results in runs]) for name in runs[0]}

    return rounded


def with_values(arguments: Arguments, change: Callable[[str, Tensor], Tensor]) -> Arguments:
    """The arguments with `change(name, tensor)` in each tensor, at the same strides and alignment."""

    def replaced(name: str, tensor: Tensor) -> Tensor:
        storage = tensor.new_empty(0).set_(tensor.untyped_storage().clone())
        twin = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return twin.copy_(change(name, tensor))

    return {name: replaced(name, value) if torch.is_tensor(value) else value for name, value in arguments.items()}


def rounded_differently(case: OpCase, arguments: Arguments, step: int) -> Arguments:
    """Without gradients, the first argument varies. Codes of one byte leave that to their scales, which follow."""
    first, *others = signature(case.reference).parameters
    are_codes = first in case.stored and f"{first}_scales" in others
    varying = case.differentiable or [f"{first}_scales" if are_codes else first]

    def rescaled(name: str, x: Tensor) -> Tensor:
        return x * (1 + step / 61) if name in varying and x.is_floating_point() else x

    return with_values(arguments, rescaled)


def trials_of(case: OpCase, arguments: Arguments, differentiate: bool = True) -> Iterator[Trial]:
    """The call, and then variants of it."""
    for step in range(_VARIANTS):
        variant = rounded_differently(case, arguments, step) if step else arguments
        rounded = with_rounded_terms(partial(exact_results, case, variant, differentiate), case.sums_stored_output)
        yield Trial(three_results(case, variant, differentiate), rounded)


def assert_meets_contract(case: OpCase, arguments: Arguments, differentiate: bool = True) -> None:
    assert_within_bounds(trials_of(case, arguments, differentiate))
