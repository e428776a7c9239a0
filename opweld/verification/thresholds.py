"""Results that lie at a threshold, where one rounding makes another choice or an infinity, and either is right."""

from collections.abc import Mapping

import torch
from torch import Tensor

from opweld.custom_ops.runtime.case import Arguments, OpCase
from opweld.verification.accuracy import in_float64, results_of, with_values
from opweld.verification.dispatch_internals import ProductsOverflowIfTheyCan

_NUDGES = 48
_NEAR_THE_LIMIT = 0.98


def held_at_the_limit(ours: Tensor, exact: Tensor) -> Tensor:
    """Where the exact value all but overflows, an infinity counts as the largest number, and has that one's error."""
    if not ours.is_floating_point():
        return ours
    limit = torch.finfo(ours.dtype).max
    is_near = (exact.abs() > _NEAR_THE_LIMIT * limit) & exact.isfinite()
    return ours.clamp(-limit, limit).where(is_near, ours)


def overflowing_with_a_product(
    case: OpCase, arguments: Arguments, results: Mapping[str, tuple[Tensor, ...]], differentiate: bool
) -> dict[str, Tensor]:
    """The entries that only ours overflows, and that eager computes from a product which all but overflows float16."""
    lost = {name: ~ours.isfinite() & eager.isfinite() for name, (ours, eager, _) in results.items()}
    if not any(entries.any() for entries in lost.values()):
        return {}
    with ProductsOverflowIfTheyCan():
        early = results_of(case.reference, case, arguments, differentiate)
    return {name: entries & ~early[name].isfinite().to(entries.device) for name, entries in lost.items()}


def rounding_decides_a_choice(case: OpCase, arguments: Arguments, results: Mapping[str, tuple[Tensor, ...]]) -> bool:
    """Whether eager's integers differ from the exact ones, or ours do only where one rounding of the inputs can."""
    choices = {name: three for name, three in results.items() if not three[0].is_floating_point()}
    if any(not eager.equal(exact) for _, eager, exact in choices.values()):
        return True
    unexplained = {name: ours != exact for name, (ours, _, exact) in choices.items() if not ours.equal(exact)}
    if not unexplained:
        return False
    widened = in_float64(arguments, case.stored)
    for step in range(1, _NUDGES + 1):
        nudged = results_of(case.reference, case, _nudged(widened, step), False)
        for name, differs in unexplained.items():
            differs &= nudged[name].to(differs.device) != choices[name][0]
        if not any(differs.any() for differs in unexplained.values()):
            return True
    return False


def _nudged(arguments: Arguments, step: int) -> Arguments:
    """By up to a rounding of float32. Equal values stay equal, so a true tie must still be broken as torch does."""

    def nudge(name: str, x: Tensor) -> Tensor:
        if x.dtype != torch.float64:
            return x
        return x + torch.finfo(torch.float32).eps * (x.abs().clamp(min=1) * (x * step * 1e12).sin()).nan_to_num()

    return with_values(arguments, nudge)
