"""Hypothesis's side of the table of cases."""

import os
import zlib
from unittest import mock

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from opweld.custom_ops.cases import CASES
from opweld.testing.drawing import SeededDraw, TensorDraw, describe

# Multiplies the number of examples, for a longer hunt than CI has time for.
EFFORT = float(os.environ.get("OPWELD_TEST_EFFORT", 1))

every_op = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def every_op_with_slow(*names):
    """`every_op`, with these marked as slow."""
    assert set(names) <= CASES.keys()
    cases = [pytest.param(case, id=name, marks=[pytest.mark.slow] * (name in names)) for name, case in CASES.items()]
    return pytest.mark.parametrize("case", cases)


class HypothesisDraw(TensorDraw):
    def __init__(self, data, dtype, device):
        self.data = data
        super().__init__(dtype, device)

    def _answer(self, lowest, highest):
        return self.data.draw(st.integers(lowest, highest))

    def choice(self, *options):
        # Among integers hypothesis favours the ends, and no option deserves that.
        self.answers.append(self.data.draw(st.sampled_from(range(len(options)))))
        return options[self.answers[-1]]


def seeded(seed, examples, check):
    """Call `check(data)` on hypothesis's draws, which follow from the string `seed`."""

    @hypothesis.seed(zlib.crc32(seed.encode()))
    @hypothesis.settings(
        max_examples=max(round(examples * EFFORT), 2),
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        # On a GPU each step of shrinking would compile kernels.
        phases=[hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * bool(os.environ.get("OPWELD_TEST_SHRINK")),
        report_multiple_bugs=False,
    )
    @hypothesis.given(st.data())
    def run(data):
        check(data)

    # Hypothesis also draws the literals of whichever local modules are loaded, so a seed alone fixes nothing.
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        run()


def for_samples(case, dtype, device, examples, check, salt=""):
    """Call `check(arguments, draw)` on drawn arguments. The seed is fixed, and differs from test to test."""

    def check_sample(data):
        draw = HypothesisDraw(data, dtype, device)
        arguments = case.sample(draw)
        try:
            check(arguments, draw)
        except Exception as error:
            error.add_note(f"{case.name}({describe(arguments)})")
            raise

    seeded(f"{case.name} {dtype} {salt}", examples, check_sample)


def tensors_in(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value)}


def calls_by_size(case, dtype, device, count):
    """Seeded draws and their arguments, smallest first."""
    draws = (SeededDraw(f"{case.name} {dtype} {number}", dtype, device) for number in range(count))
    calls = [(draw, case.sample(draw)) for draw in draws]
    return sorted(calls, key=lambda call: sum(map(torch.numel, tensors_in(call[1]).values())))


def covering(calls, features_of):
    """Those of the calls that have a feature which no earlier one has."""
    seen = set()
    for draw, arguments in calls:
        if not seen.issuperset(features := features_of(arguments)):
            seen.update(features)
            yield draw, arguments
