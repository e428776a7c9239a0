"""Softmax against torch's own."""

from functools import partial

import pytest
import torch
from torch import inf, nan
from torch.testing import assert_close

import opweld
from opweld.custom_ops.runtime import devices
from tests.custom_ops.comparing import assert_same

TWO_SMS = devices.H100._replace(num_sms=2)


@pytest.mark.parametrize(
    ("shape", "dim", "stand_in"),
    [
        ((7, 100), -1, devices.H100),
        ((7, 16500), -1, devices.H100),
        ((6, 530_000), -1, TWO_SMS),
        ((2, 1100, 40), 1, devices.H100),
        ((2, 1100, 40), 1, TWO_SMS),
    ],
    ids=["registers", "look-back", "walked", "split across", "walked across"],
)
def test_softmax_of_masked_and_broken_rows(shape, dim, stand_in, randn, monkeypatch):
    monkeypatch.setattr(devices, "stand_in", stand_in)
    x = 3 * randn(*shape, grad=False)
    rows = x if dim == -1 else x[0].T
    rows[0], rows[1, :-3], rows[2, -1], rows[3, -1] = -inf, -inf, nan, inf
    rows[4] = torch.finfo(torch.float32).min
    rows[5] = rows[5].sort().values + 1e3
    assert_close(opweld.softmax(x, dim), x.double().softmax(dim).float(), rtol=1e-5, atol=0, equal_nan=True)
    assert_same(partial(opweld.softmax, dim=dim), lambda x: x.double().softmax(dim).float(), x, rtol=1e-4, atol=1e-6)


def test_softmax_casts_its_input_first(randn):
    x = 30 * randn(4, 50, grad=False)
    assert_close(opweld.softmax(x, 1, torch.bfloat16), x.softmax(1, torch.bfloat16))
    assert_close(opweld.softmax(x.long(), 1, torch.float32), x.long().softmax(1, torch.float32))


@pytest.mark.parametrize("width", [100, 16500], ids=["registers", "look-back"])
def test_softmax_keeps_subnormal_probabilities(width, device):
    """A GPU's `exp2` would flush them, and their logarithm would be -inf."""
    x = torch.full((width,), -90.0, device=device)
    x[0] = 0
    assert_close(opweld.softmax(x, 0), x.double().softmax(0).float(), rtol=1e-3, atol=0)
