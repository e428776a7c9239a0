"""Extreme values, in a call whose sizes and strides stay as they were, so that no kernel is compiled for them."""

import random
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.runtime.case import Arguments, OpCase, Waived
from opweld.testing.accuracy import exact_results, results_of, three_results, with_rounded_terms
from opweld.testing.bounds import Results, Trial, assert_within_bounds
from opweld.testing.drawing import Redraw, TensorDraw, describe
from opweld.testing.thresholds import held_at_the_limit, overflowing_with_a_product, rounding_decides_a_choice

_DRAWS = 48


def _rare(values: Tensor, one_in: int) -> Tensor:
    """Marks the largest value, and about one in `one_in` beside it."""
    return (values == values.max()) | ((values.abs() * 1e6).long() % one_in == 1)


def _constant_rows(values: Tensor) -> Tensor:
    return values[..., :1].expand_as(values) if values.dim() else values


def _peaking_at(peak: float, values: Tensor) -> Tensor:
    return values * (peak / values.abs().max().clamp(min=1e-9))


_NOT_FINITE: dict[str, Callable[[Tensor], Tensor]] = {
    "NaN": lambda values: values.masked_fill(_rare(values, 1000), torch.nan),
    "infinity": lambda values: values.masked_fill(_rare(values, 1000), torch.inf),
    "minus infinity": lambda values: values.masked_fill(_rare(values, 1000), -torch.inf),
}
KINDS: dict[str, Callable[[Tensor], Tensor]] = {
    "zeros": torch.zeros_like,
    "zero rows": lambda values: values.where(_constant_rows(values) > 0, 0),
    "constant rows": _constant_rows,
    "tiny values": lambda values: values * 1e-6,  # Subnormal in float16.
    "vanishing values": lambda values: values * 1e-25,  # Their squares are 0 in float32.
    "outliers": lambda values: values.where(~_rare(values, 100), values * 100),
    "large values": lambda values: _peaking_at(1000, values),
    "values near float16's limit": lambda values: _peaking_at(65_000, values),
    **_NOT_FINITE,
}


class Extreme(NamedTuple):
    kind: str
    changed: list[str]
    arguments: Arguments
    dtype: torch.dtype
    redrawn: Callable[[int], Arguments]
    """Other values of this kind, for each salt but 0."""

    def __str__(self) -> str:
        return f"{self.kind} in {' and '.join(self.changed)}"


def extremes_of(case: OpCase, draw: TensorDraw, call: Arguments, kinds: Iterable[str] = KINDS) -> Iterator[Extreme]:
    """For each kind, the `call` that came of `draw`, with such values in one of its tensors."""
    tensors = {name: value for name, value in call.items() if torch.is_tensor(value) and value.numel()}

    def redrawn(kind: str, position: int, salt: int) -> Arguments:
        return case.sample(Redraw(draw, position, KINDS[kind], salt))

    for kind in kinds if tensors else ():
        # A sample draws tensors that it then leaves out, so several may have to be tried.
        for position in random.Random(f"{kind} {draw.answers}").sample(range(draw.floats_drawn), draw.floats_drawn):
            arguments = redrawn(kind, position, 0)
            if describe(arguments) != describe(call):
                continue
            differ = torch.stack([(was != arguments[name]).any() for name, was in tensors.items()]).tolist()
            if changed := list(compress(tensors, differ)):
                yield Extreme(kind, changed, arguments, draw.dtype, partial(redrawn, kind, position))
                break


def assert_withstands(case: OpCase, extreme: Extreme) -> None:
    if Waived.ALL in _waived(case, extreme):
        results_of(case.op, case, extreme.arguments, differentiate=True)
    else:
        assert_within_bounds(trials_at(case, extreme))


def trials_at(case: OpCase, extreme: Extreme) -> Iterator[Trial]:
    """The call, and then other draws of its kind."""
    differentiate = extreme.kind not in _NOT_FINITE
    for salt in range(_DRAWS):
        arguments = extreme.redrawn(salt) if salt else extreme.arguments
        results = _comparable_results(case, arguments, differentiate, _waived(case, extreme))
        rounded = with_rounded_terms(partial(exact_results, case, arguments, differentiate), case.sums_stored_output)
        yield Trial(results, rounded, is_extreme=True)


def _waived(case: OpCase, extreme: Extreme) -> set[Waived]:
    return {
        exemption.waived
        for exemption in case.exemptions
        if extreme.dtype in exemption.dtypes and re.match(exemption.values, str(extreme))
    }


def _comparable_results(case: OpCase, arguments: Arguments, differentiate: bool, waived: set[Waived]) -> Results:
    """Ours, eager's and the exact results, with NaN wherever torch does not define them."""
    results = three_results(case, arguments, differentiate)
    if rounding_decides_a_choice(case, arguments, results):
        return {}
    barely_finite = overflowing_with_a_product(case, arguments, results, differentiate)

    def where_defined(name: str, ours: Tensor, eager: Tensor, exact: Tensor) -> tuple[Tensor, ...]:
        if not ours.is_floating_point():
            return ours, eager, exact
        is_finite, ours = ours.isfinite(), held_at_the_limit(ours, eager, exact)
        defined = eager.isfinite() & exact.to(eager.dtype).isfinite()
        if name in barely_finite:
            defined &= ~barely_finite[name]
        if Waived.CONTAINMENT in waived and "output 0" in results:
            is_sound = results["output 0"][1].isfinite().all()
            defined = (defined | _agree(eager, exact)).where(is_sound, defined & is_finite)
        elif Waived.PROPAGATION not in waived:
            defined |= _agree(eager, exact)
        if Waived.GRADIENTS in waived and name.startswith("gradient"):
            defined &= ours.isfinite() != exact.isfinite()  # Only such entries are left, and any of them fails.
        return tuple(result.where(defined, torch.nan) for result in (ours, eager, exact))

    return {name: where_defined(name, *three) for name, three in results.items()}


def _agree(eager: Tensor, exact: Tensor) -> Tensor:
    return (eager == exact) | (eager.isnan() & exact.isnan())
