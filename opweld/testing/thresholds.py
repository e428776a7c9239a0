"""Results that lie at a threshold, where one rounding makes another choice or an infinity, and either is right."""

import torch
from torch import Tensor

from opweld.custom_ops.runtime.case import Arguments, OpCase
from opweld.testing.accuracy import exact_results, results_of
from opweld.testing.bounds import Results
from opweld.testing.dispatch_internals import ProductsOverflowIfTheyCan, RoundedTerms

_ROUNDED_RUNS = 48
_NEAR_THE_LIMIT = 0.98


def held_at_the_limit(ours: Tensor, eager: Tensor, exact: Tensor) -> Tensor:
    """Where another value all but overflows, an infinity counts as the largest number, and has that one's error."""
    if not ours.is_floating_point():
        return ours
    limit = torch.finfo(ours.dtype).max
    is_near = (exact.abs().fmax(eager.abs().nan_to_num(0, 0)) > _NEAR_THE_LIMIT * limit) & exact.isfinite()
    return ours.clamp(-limit, limit).where(is_near, ours)


def overflowing_with_a_product(
    case: OpCase, arguments: Arguments, results: Results, differentiate: bool
) -> dict[str, Tensor]:
    """The entries that only ours overflows, and that eager computes from a product which all but overflows float16."""
    if not results or not any(torch.is_tensor(value) and value.dtype == torch.float16 for value in arguments.values()):
        return {}
    lost = {name: ~ours.isfinite() & eager.isfinite() for name, (ours, eager, _) in results.items()}
    if not torch.stack([entries.any() for entries in lost.values()]).any():
        return {}
    with ProductsOverflowIfTheyCan():
        early = results_of(case.reference, case, arguments, differentiate)
    return {name: entries & ~early[name].isfinite() for name, entries in lost.items()}


def rounding_decides_a_choice(case: OpCase, arguments: Arguments, results: Results) -> bool:
    """Whether eager's integers differ from the exact ones, or ours do only where a rounding of the terms can."""
    choices = {name: three for name, three in results.items() if not three[0].is_floating_point()}
    differing = [((ours != exact) | (eager != exact)).any() for ours, eager, exact in choices.values()]
    if not differing or not torch.stack(differing).any():
        return False
    if any(not eager.equal(exact) for _, eager, exact in choices.values()):
        return True
    unexplained = {name: ours != exact for name, (ours, _, exact) in choices.items()}
    for salt in range(_ROUNDED_RUNS):
        with RoundedTerms(torch.float32, salt):
            rounded = exact_results(case, arguments, False)
        for name, differs in unexplained.items():
            differs &= rounded[name] != choices[name][0]
        if not any(differs.any() for differs in unexplained.values()):
            return True
    return False
