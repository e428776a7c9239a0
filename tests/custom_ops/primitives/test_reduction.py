"""Sums and dot products against torch's own."""

import pytest
import torch
from torch import inf, nan, ones

import opweld
from opweld.custom_ops.runtime import devices
from opweld.fake_impls.conventions import FP8
from opweld.testing.accuracy import poisoned_allocations
from tests.custom_ops import gpus
from tests.custom_ops.comparing import assert_equal, assert_same, with_gradients


@pytest.mark.parametrize("dim", [None, (), 0, -1, (0, 2), (0, 1, 3), (3, 1)], ids=str)
def test_sum_over_any_dimensions(dim, randn):
    x = randn(3, 4, 5, 12)[..., :6]
    assert_same(lambda x: opweld.sum(x, dim), lambda x: x.sum(dim), x)
    assert_equal(opweld.sum(x.int().expand(2, *x.shape), dim, True), x.int().expand(2, *x.shape).sum(dim, True))


def test_sums_of_many_passes_and_of_nothing(randn):
    x = (4 * randn(130 * 128, 33, grad=False)).round()
    with poisoned_allocations():
        assert_equal(opweld.sum(x, 0), x.sum(0))
        assert_equal(opweld.sum(x[:0], 0), x[:0].sum(0))
        assert_equal(opweld.dot(x[:0, 0], x[:0, 0]), x[:0, 0] @ x[:0, 0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_are_rounded_only_at_the_end(dtype, device):
    """Each half overflows float16, and would swallow the 3 in bfloat16."""
    x = torch.tensor([256.0] * 10_000 + [3.0] + [-256.0] * 10_000, dtype=dtype, device=device)
    assert opweld.sum(x).item() == opweld.dot(x, torch.ones_like(x)).item() == 3


def test_dot_and_its_gradients(randn, device):
    assert_same(opweld.dot, torch.dot, randn(300), randn(600)[::2])
    for values in ([inf, 1.0], [inf, -inf], [nan, 1.0]):
        x = torch.tensor(values, device=device)
        assert_equal((opweld.sum(x), opweld.dot(x, x)), (x.sum(), x @ x))


@pytest.mark.parametrize("stand_in", [devices.H100, gpus.A100], ids=["Hopper", "Ampere"])
@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_every_fp8_code_is_summed_as_its_value(dtype, stand_in, randn, device, monkeypatch):
    monkeypatch.setattr(devices, "stand_in", stand_in)
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(dtype)
    assert_equal(opweld.sum(codes[:, None], 1), codes.float())
    x, y = randn(2, 9000, grad=False).mul(2).round()
    for other_dtype in FP8:
        assert_equal(opweld.dot(x.to(dtype), y.to(other_dtype)), x.to(dtype).float() @ y.to(other_dtype).float())
    _, grad, _ = with_gradients(opweld.dot, ones(4, device=device).to(dtype), x[:4].to(dtype))
    assert grad.dtype == dtype


def test_integer_sums_are_exact_past_int32(device):
    x = torch.full((140_000,), -128, dtype=torch.int8, device=device)
    assert_equal(opweld.dot(x, x), torch.tensor(140_000 * 128**2, device=device))
    for terms in (x[:9000], x[:9000].view(torch.uint8), x[:9000].bool(), x[:9000].int() << 24):
        assert_equal(opweld.sum(terms), terms.sum())
