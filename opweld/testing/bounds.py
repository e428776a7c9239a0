"""The accuracy contract as arithmetic on results: how far ours are from the exact ones, and how far they may be."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, tee
from typing import NamedTuple

import torch
from torch import Tensor

from opweld.testing.dispatch_internals import underflow_of

Results = Mapping[str, tuple[Tensor, ...]]
"""Ours, eager's and the exact one, by name. An entry that is NaN in all three is not compared."""

# Just over one step of bfloat16.
MOST_BIAS = 0.01
_BIAS_TRIALS, _BIAS_ENTRIES = 16, 4096


class Errors(NamedTuple):
    """Of one result. Sizes are root mean squares over the entries whose exact value is finite."""

    mismatches: float = 0
    """Integers that are not eager's, and non-finite values that are not the exact ones."""
    ours: float = 0
    eager: float = 0
    size: float = 0
    bias: float = 0


@dataclass(frozen=True)
class Trial:
    """The results of one call."""

    results: Results
    rounded: Callable[[torch.dtype], Mapping[str, Tensor]] | None = None
    """Stacks of the exact results, as they come out when the terms of their sums are rounded for this dtype."""
    is_extreme: bool = False

    @cached_property
    def errors(self) -> dict[str, Errors]:
        # They are read back at once, since each read waits for a turn on a GPU that other processes use too.
        rows = [self._measure(name) for name in self.results]
        return {
            name: Errors(*row)
            for name, row in zip(self.results, torch.stack(rows).tolist() if rows else (), strict=True)
        }

    def error_and_bound(self, name: str) -> tuple[float, float]:
        """The terms are sized only if a rounding of the result itself does not explain the error."""
        errors, (ours, _, exact) = self.errors[name], self.results[name]
        if not ours.is_floating_point():
            assert not errors.mismatches, f"{name}: wrong integers"
            return 0.0, 0.0
        assert not errors.mismatches, f"{name}: non-finite values"
        floor = torch.finfo(ours.dtype).eps * errors.size + underflow_of(ours.dtype)
        if errors.ours > 2 * errors.eager + floor:
            floor = max(floor, self._size(self._noise(name), exact).item())
        return errors.ours, 2 * errors.eager + floor

    def biases(self, name: str) -> list[float]:
        """Ours and eager's, in the entries that stand well clear of the rounding of their terms. NaN if none do."""
        ours, eager, exact = self.results[name]
        clear = exact.where(exact.abs() > 8 * self._noise(name), torch.nan)
        return torch.stack([_bias(ours, clear), _bias(eager, clear)]).tolist()

    def _measure(self, name: str) -> Tensor:
        ours, eager, exact = self.results[name]
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), f"{name}: wrong shape or dtype"
        if not ours.is_floating_point() or not ours.numel():
            return torch.nn.functional.pad((ours != eager).sum().double()[None], (0, len(Errors._fields) - 1))
        exact = exact.double()
        agrees = exact.isfinite() | (ours == exact) | (ours.isnan() & exact.isnan())
        sizes = self._size(torch.stack((ours - exact, eager - exact, exact)), exact)
        return torch.cat(((~agrees).sum().double()[None], sizes, _bias(ours, exact)[None]))

    def _noise(self, name: str) -> Tensor:
        """For each entry, how far one rounding of the terms moves it."""
        ours, _, exact = self.results[name]
        if self.rounded is None:
            return torch.zeros_like(exact)
        return (self.rounded(ours.dtype)[name] - exact).nan_to_num(0, 0, 0).square().mean(0).sqrt()

    def _size(self, values: Tensor, exact: Tensor) -> Tensor:
        """Of a tensor of `exact`'s shape, or of each in a stack."""
        magnitudes, finite = exact.abs().flatten(), exact.isfinite().flatten()
        # Huge entries, such as the log-sum-exp of a row masked by a dtype's minimum, must not drown the others.
        huge = 1e3 * _some(magnitudes).nan_to_num(0, 0).median(0).values.clamp(min=1) if self.is_extreme else 1e3
        tamed = values.reshape(*values.shape[: values.dim() - exact.dim()], -1) / (magnitudes / huge).clamp(min=1)
        return (tamed.where(finite, 0).square().sum(-1) / finite.sum().clamp(min=1)).sqrt()


def _some(values: Tensor) -> Tensor:
    """Enough entries for a median, from all rows and columns."""
    return values.flatten()[:: values.numel() // _BIAS_ENTRIES | 1]


def _bias(values: Tensor, exact: Tensor) -> Tensor:
    """The median relative error, of the entries that are large enough for the dtype to show it."""
    values, exact = _some(values), _some(exact)
    shown = exact.abs() > 2 * underflow_of(values.dtype) / MOST_BIAS
    return (values / exact - 1).where(shown, torch.nan).nanmedian(0).values


def assert_within_bounds(trials: Iterable[Trial]) -> None:
    """Judges the first trial. The others are of like calls, and are made only to tell a fault from bad luck."""
    (trials,) = tee(trials, 1)

    def having(name: str) -> Iterator[Trial]:
        return (trial for trial in copy(trials) if name in trial.results)

    for name in next(copy(trials)).results:
        _assert_unbiased(name, having(name))
        _assert_small_error(name, having(name))


def _assert_small_error(name: str, trials: Iterator[Trial]) -> None:
    """Where a few values make up the error, eager is sometimes lucky. Then the same bound is put to more trials."""
    pairs = []
    for trial in trials:
        pairs.append(trial.error_and_bound(name))
        # A trial with a wide bound counts as one with the usual bound, or it alone would decide.
        usual = statistics.median(bound for _, bound in pairs)
        weighted = [(error, bound) if bound <= usual else (error * usual / bound, usual) for error, bound in pairs]
        error, allowed = (math.hypot(*column) / len(pairs) ** 0.5 for column in zip(*weighted, strict=True))
        is_beyond_luck = len(pairs) > 3 and error > 8 * allowed
        if is_beyond_luck or not allowed < error < math.inf:
            break
    assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def _assert_unbiased(name: str, trials: Iterator[Trial]) -> None:
    """Roundings go either way. So an error of scale shows even where it is smaller than they are."""
    biases: list[list[float]] = []
    for trial in islice(trials, _BIAS_TRIALS):
        if not biases and not abs(trial.errors[name].bias) > MOST_BIAS:
            return
        if all(map(math.isfinite, pair := trial.biases(name))):
            biases.append(pair)
        if not biases or abs(bias := statistics.fmean(ours for ours, _ in biases)) <= MOST_BIAS:
            return
        if (freedom := len(biases) - 1) > 1:
            ours, eager = zip(*biases, strict=True)
            # Student's t, as far out in its tail as chance gets once in 10,000 times.
            chance = freedom**0.5 * 1e4 ** (1 / freedom) * statistics.stdev(ours) / len(ours) ** 0.5
            allowed = max(MOST_BIAS, 2 * abs(statistics.median(eager))) + chance
            assert abs(bias) <= allowed, f"{name}: error of scale {bias:+.2%}, allowed {allowed:.2%}"
