"""The fused layers of a decode step against the steps that a model takes one by one."""

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld.testing.accuracy import assert_accurate, poisoned_allocations

pytestmark = pytest.mark.newest

HIDDEN, EPS = 320, 1e-5
# One row is multiplied and summed, and more go to the tensor cores.
both_paths = pytest.mark.parametrize("rows", [1, 5])


@pytest.fixture
def values(randn):
    return lambda *shape, dtype=torch.bfloat16: randn(*shape, dtype=dtype, grad=False)


@pytest.fixture
def weight(values):
    return lambda *shape, **options: values(*shape, **options) * shape[-1] ** -0.5


def assert_matches(fused, unfused, *tensors):
    with poisoned_allocations():
        ours = fused(*tensors)
    assert_accurate("out", ours, unfused(*tensors), lambda: unfused(*(tensor.double() for tensor in tensors)))


def normed(x, gain):
    return F.rms_norm(x, x.shape[-1:], gain, EPS)


@both_paths
def test_linear_with_a_bias_and_a_residual(rows, values, weight):
    tensors = values(1, rows, HIDDEN), weight(70, HIDDEN), values(70), values(1, rows, 70)
    assert_matches(opweld.fused_linear, lambda x, w, bias, residual: F.linear(x, w, bias) + residual, *tensors)


@both_paths
def test_qkv_from_slices_of_one_weight_after_gemmas_norm(rows, values, weight):
    def fused(x, w, gain):
        return torch.cat(opweld.fused_qkv(x, *w.split([50, 9, 17]), norm_weight=gain, eps=EPS, weight_offset=1.0), -1)

    tensors = values(rows, HIDDEN), weight(76, HIDDEN), values(HIDDEN)
    assert_matches(fused, lambda x, w, gain: F.linear(normed(x, 1 + gain), w), *tensors)


@both_paths
def test_gate_up_after_llamas_norm(rows, values, weight):
    def fused(x, gate, up, gain):
        return opweld.fused_gate_up(x, gate, up, norm_weight=gain, eps=EPS)

    def unfused(x, gate, up, gain):
        return F.silu(F.linear(normed(x, gain), gate)) * F.linear(normed(x, gain), up)

    assert_matches(fused, unfused, values(rows, HIDDEN), weight(70, HIDDEN), weight(70, HIDDEN), values(HIDDEN))


@both_paths
@pytest.mark.parametrize("size", [0.0, 1e4])
def test_the_norm_of_zeros_and_of_values_whose_squares_overflow_float16(size, rows, values, weight):
    x, gain = values(rows, HIDDEN, dtype=torch.float16), values(HIDDEN, dtype=torch.float16)
    w = weight(70, HIDDEN, dtype=torch.float16)
    assert_matches(
        lambda x, w, gain: opweld.fused_linear(x, w, norm_weight=gain, eps=EPS),
        lambda x, w, gain: F.linear(normed(x, gain), w),
        *(x * size, w, gain * 8),
    )


def test_a_nan_stays_in_its_row_and_in_its_output(values, weight):
    x, w = values(5, HIDDEN), weight(70, HIDDEN)
    x[1, -1], w[69, 0] = torch.nan, torch.nan
    for rows in (x, x[:1]):
        assert torch.equal(opweld.fused_linear(rows, w).isnan(), F.linear(rows.double(), w.double()).isnan())


@pytest.mark.parametrize("tokens", [1, 12], ids=["unsorted", "sorted"])
def test_moe_step_with_an_expert_that_is_elsewhere(tokens, values, weight, device):
    ids = torch.rand(tokens, 4).argsort()[:, :3].to(device)
    ids[0, 1] = 4

    def fused(x, w13, w2, shares, gain):
        return opweld.fused_moe_step(x, w13, w2, shares, ids, residual=x, norm_weight=gain, eps=EPS)

    def unfused(x, w13, w2, shares, gain):
        out = x
        for expert in range(4):
            gate, up = F.linear(normed(x, gain), w13[expert]).chunk(2, -1)
            out = out + F.linear(F.silu(gate) * up, w2[expert]) * (shares * (ids == expert)).sum(1, keepdim=True)
        return out

    tensors = values(tokens, 96), weight(4, 48, 96), weight(4, 96, 24), values(tokens, 3), values(96)
    assert_matches(fused, unfused, *tensors)


_X, _W = torch.ones(2, 8), torch.ones(4, 8)
REFUSALS = {
    "weight is of shape [8, 4], but must be of shape [outputs, 8]": lambda: opweld.fused_linear(_X, _W.T),
    "weight is torch.float16, but must be torch.float32": lambda: opweld.fused_linear(_X, _W.half()),
    "residual is of shape [2, 8], but must be of shape [2, 4]": lambda: opweld.fused_linear(_X, _W, residual=_X),
    "eps is None": lambda: opweld.fused_linear(_X, _W, norm_weight=_X[0]),
    "v_weight is None, but must be given along with v_bias": lambda: opweld.fused_qkv(_X, _W, _W, v_bias=_W[:, 0]),
    "up_weight is of shape [2, 8], but must be of shape [4, 8]": lambda: opweld.fused_gate_up(_X, _W, _X),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises((ValueError, TypeError)) as refusal:
        REFUSALS[message]()
    assert message in str(refusal.value)
