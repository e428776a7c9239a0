"""The activations, addition and the transpose against torch's own."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan
from torch.testing import assert_close

import opweld
from opweld.fake_impls.conventions import FP8
from tests.custom_ops.comparing import assert_equal, assert_same

ACTIVATIONS = {
    "relu": (opweld.relu, F.relu),
    "gelu": (opweld.gelu, F.gelu),
    "gelu tanh": (partial(opweld.gelu, approximate="tanh"), partial(F.gelu, approximate="tanh")),
    "silu": (opweld.silu, F.silu),
    "swish": (opweld.swish, F.silu),
    "sigmoid": (opweld.sigmoid, torch.sigmoid),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("ours", "torchs"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations_out_to_infinity(ours, torchs, dtype, randn, device):
    """In float64, since on some CPUs torch's float32 GELU makes NaN of infinity, which its others do not."""
    special = torch.tensor([nan, inf, -inf, 0.0, -0.0, 1e4, -1e4, 90.0, -90.0], device=device)
    assert_same(ours, lambda x: torchs(x.double()).to(dtype), torch.cat((special, 3 * randn(200))).to(dtype))


def test_gelus_polynomial_is_as_close_as_float32_can_tell(device):
    far = torch.logspace(1, 38, 500, device=device)
    x = torch.cat((torch.linspace(-10, 10, 15_000, device=device), far, -far))
    assert_close(opweld.gelu(x).double(), F.gelu(x.double()), rtol=2e-7, atol=1.5e-7)


def test_activations_of_integers(device):
    x = torch.tensor([-(2**40), -3, 0, 5, 2**40 + 1], device=device)
    assert_equal(opweld.relu(x), x.relu())
    assert_close(opweld.sigmoid(x), x.sigmoid())


DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_add_promotes_and_wraps_as_torch_does(dtype, device):
    values = torch.tensor([0, 1, 100, 127, -128, 2049, -3], device=device)
    for own in (values.to(dtype), values[3].to(dtype)):
        for other_dtype, index in itertools.product(DTYPES, (slice(None), 3)):
            other = values.flip(0)[index].to(other_dtype)
            assert_equal(opweld.add(own, other), own + other)
        for number in (True, 100, 0.25):
            assert_equal(opweld.add(own, number), own + number)
        assert_equal(opweld.add(own, own, alpha=2), torch.add(own, own, alpha=2))


def test_add_broadcasts_both_ways(randn, device):
    x, y = randn(3, 1, 5, 1, 7), randn(7, 2, 1, 4).permute(3, 2, 1, 0)
    assert_same(partial(opweld.add, alpha=-3), partial(torch.add, alpha=-3), x, y)
    assert_equal(opweld.add(torch.tensor(2.0), x), 2 + x)
    special = torch.tensor([nan, inf, -inf, 1.0], device=device)
    assert_equal(opweld.add(special[:, None], special), special[:, None] + special)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, *FP8], ids=str)
def test_transpose_moves_every_bit(dtype, device):
    bits = torch.randint(2 if dtype == torch.bool else 256, (2, 130, 70 * dtype.itemsize), dtype=torch.uint8)
    x = bits.to(device).view(dtype)
    for dims in ((), (0, 2), (1, 0)):
        expected = x.transpose(*dims or (1, 2)).contiguous()
        assert_equal(opweld.transpose(x, *dims).view(torch.uint8), expected.view(torch.uint8))
