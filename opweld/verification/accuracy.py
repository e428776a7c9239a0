"""The accuracy contract: against the reference in float64, at most twice eager's error, plus one rounding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from opweld.custom_ops.runtime.case import Arguments, OpCase
from opweld.custom_ops.runtime.registration import as_tuple

FEW_VALUES = 64
# Each step of a comparison reads a number back, which waits for a turn on a card that other processes use too.
_MOST_COMPARED_ON_THE_HOST = 1 << 15


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Outputs and scratch start out as NaN (integers as a huge value), so that what a kernel fails to write shows."""

    def poisoning(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def allocate_poisoned(*args: Any, **kwargs: Any) -> Tensor:
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max // 2)

        return allocate_poisoned

    with mock.patch.multiple(torch, empty=poisoning(torch.empty), empty_strided=poisoning(torch.empty_strided)):
        yield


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
    outputs = dict(enumerate((*as_tuple(function(**arguments | written)), *written.values())))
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


def errors_of(name: str, ours: Tensor, eager: Tensor, exact: Tensor, *, typical: float = 1.0) -> tuple[float, float]:
    """Our root-mean-square error, and the one allowed. All else about the result is asserted."""
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), f"{name}: wrong shape or dtype"
    if not ours.is_floating_point():
        assert torch.equal(ours, eager), f"{name}: wrong integers"
        return 0.0, 0.0
    finite = exact.isfinite()
    torch.testing.assert_close(
        ours[~finite].double(), exact[~finite].double(), equal_nan=True, msg=f"{name}: non-finite values"
    )
    if not finite.any():
        return 0.0, 0.0

    def size(values: Tensor) -> float:
        # Huge entries, such as the log-sum-exp of a row masked by a dtype's minimum, must not drown the others.
        return (values / (exact.abs() / (1e3 * typical)).clamp(min=1))[finite].square().mean().sqrt().item()

    # Inputs are of order 1, so a result that cancels to nearly nothing still carries roundings of that order.
    rounding = torch.finfo(ours.dtype).eps * max(size(exact), 1.0)
    return size(ours - exact), 2 * size(eager - exact) + rounding


def assert_accurate(name: str, ours: Tensor, eager: Tensor, exact: Tensor, *, typical: float = 1.0) -> None:
    assert_within(name, *errors_of(name, ours, eager, exact, typical=typical))


def assert_within(name: str, error: float, allowed: float) -> None:
    assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def three_results(case: OpCase, arguments: Arguments, differentiate: bool) -> dict[str, tuple[Tensor, ...]]:
    """Ours, eager's and the exact one, by name."""
    with poisoned_allocations():
        ours = results_of(case.op, case, arguments, differentiate)
    eager = results_of(case.reference, case, arguments, differentiate)
    exact = results_of(case.reference, case, in_float64(arguments, case.stored), differentiate)
    assert ours.keys() == exact.keys()
    return {name: tuple(_where_compared(each[name]) for each in (ours, eager, exact)) for name in ours}


def _where_compared(result: Tensor) -> Tensor:
    return result.cpu() if result.numel() <= _MOST_COMPARED_ON_THE_HOST else result


def with_values(arguments: Arguments, change: Callable[[str, Tensor], Tensor]) -> Arguments:
    """The arguments with `change(name, tensor)` in each tensor, at the same strides and alignment."""

    def replaced(name: str, tensor: Tensor) -> Tensor:
        storage = tensor.new_empty(0).set_(tensor.untyped_storage().clone())
        twin = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return twin.copy_(change(name, tensor))

    return {name: replaced(name, value) if torch.is_tensor(value) else value for name, value in arguments.items()}


def rounded_differently(case: OpCase, arguments: Arguments, step: int) -> Arguments:
    def rescaled(name: str, x: Tensor) -> Tensor:
        varies = (
            name in case.differentiable
            if case.differentiable
            else name == next(iter(signature(case.reference).parameters))
        )
        return x * (1 + step / 61) if varies and x.is_floating_point() else x

    return with_values(arguments, rescaled)


def _values_behind_error(ours: Tensor, exact: Tensor) -> float:
    """How many equal errors would be as concentrated as these. It is 1 if a single one dwarfs the rest."""
    squares = (ours - exact)[exact.isfinite()].square()
    return (squares.sum().square() / squares.square().sum()).item()


def assert_meets_contract(case: OpCase, arguments: Arguments, differentiate: bool = True) -> None:
    for name, results in three_results(case, arguments, differentiate).items():
        error, allowed = errors_of(name, *results)
        if error > allowed and _values_behind_error(results[0], results[2]) < FEW_VALUES:
            # Among a few values eager is sometimes lucky. The same bound is put to more values, these included.
            variants = (rounded_differently(case, arguments, step) for step in range(1, 16))
            more = [three_results(case, variant, differentiate)[name] for variant in variants]
            error, allowed = errors_of(name, *map(torch.stack, zip(results, *more, strict=True)))
        assert_within(name, error, allowed)
