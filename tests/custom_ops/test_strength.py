"""The checks must fail a wrong kernel. Here one stands in that gives the exact results, rounded, with one fault."""

from copy import copy
from dataclasses import replace
from itertools import tee

import pytest
import torch

from opweld.custom_ops.runtime.case import KERNEL_DTYPES
from opweld.testing.accuracy import trials_of
from opweld.testing.bounds import assert_within_bounds
from opweld.testing.drawing import Redraw
from opweld.testing.extremes import Extreme, trials_at
from tests.custom_ops.drawing import calls_by_size, every_op, tensors_in

pytestmark = pytest.mark.no_device


def shifted_by_a_row(x):
    rows = x.squeeze()
    return x.flatten().roll(rows.shape[-1] if rows.dim() > 1 else 1).view(x.shape)


FAULTS = {"zeroed": torch.zeros_like, "scaled by 2%": lambda x: x * 1.02, "shifted by a row": shifted_by_a_row}


class Scaled(Redraw):
    def _changed(self, values):
        return self._change(values)


@pytest.fixture(autouse=True)
def run_the_kernels(monkeypatch):
    """No kernel's results are looked at."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")


def trials_with_inputs_of(scale, case, draw, call):
    if scale == 1:
        return trials_of(case, call)

    def redrawn(salt):
        return case.sample(Scaled(draw, 0, lambda values: values * scale, salt))

    # By verify's own names, so that an op's exemptions hold here as they do there.
    kind = "large values" if scale > 1 else "tiny values"
    return trials_at(case, Extreme(kind, list(tensors_in(call)), redrawn(0), draw.dtype, redrawn))


def with_fault(fault, name, trials):
    for trial in copy(trials):
        if name in trial.results:
            _, eager, exact = trial.results[name]
            ours = fault(exact).to(eager.dtype).where(exact.isfinite(), eager)
            yield replace(trial, results={name: (ours, eager, exact)})


def is_a_fault(faulty, eager, exact):
    """Not if it moves the result by a mere rounding, as a shift of equal rows does, or if the result is all rounding.

    This asks nothing of the checks, or a floor that is too high would excuse itself.
    """
    if not faulty.is_floating_point():
        return not faulty.equal(eager)
    limits, finite = torch.finfo(faulty.dtype), exact.isfinite()
    change, eagers_error, size = (x[finite].norm() for x in (faulty - exact, eager - exact, exact))
    step = limits.eps * size + max(limits.smallest_normal * limits.eps, 2**-126) * finite.sum().sqrt()
    return change > 2 * step and eagers_error < size / 2


def has_rows(call):
    """Across a single channel, a norm's gradient cancels altogether."""
    first, *others = tensors_in(call).values()
    return first.shape[-1:] != (1,) and first.numel() > 1 and all(x.numel() for x in others)


def passes(trials):
    try:
        assert_within_bounds(trials)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in KERNEL_DTYPES[1:])], ids=str
)
@every_op
def test_a_fault_in_any_result_fails_at_any_scale(case, dtype):
    calls = [(draw, call) for draw, call in calls_by_size(case, dtype, "cpu", 16) if has_rows(call)]
    for scale in (1e-3, 1, 1e3):
        tried = set()
        # The smallest call has the fewest entries to tell by. In some, a fault changes nothing.
        for draw, call in calls:
            (trials,) = tee(trials_with_inputs_of(scale, case, draw, call), 1)
            for name in next(copy(trials)).results:
                assert passes(with_fault(torch.clone, name, trials)), f"{name}, at {scale}"
                for kind, fault in FAULTS.items():
                    if is_a_fault(*next(with_fault(fault, name, trials)).results[name]):
                        tried.add(kind)
                        assert not passes(with_fault(fault, name, trials)), f"{name}, {kind}, at {scale}"
            if len(tried) == len(FAULTS):
                break
        # At the other scales, all of some ops' results lie outside float16's range.
        assert len(tried) == len(FAULTS) or (dtype == torch.float16 and scale != 1), f"at {scale}"
