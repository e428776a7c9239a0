"""The norms against torch's and transformers' own."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import opweld
from tests.graph_passes.harness import assert_same_behaviour

pytestmark = pytest.mark.newest


CAST_ORDERS = {LlamaRMSNorm: {"round_before_weight": True}, GptOssRMSNorm: {}, Gemma2RMSNorm: {"weight_offset": 1.0}}


@pytest.mark.parametrize("module", CAST_ORDERS)
@torch.no_grad()
def test_cast_orders_match_nearly_bit_for_bit(module, randn, device):
    """The wrong order changes about a quarter of the values."""
    norm, x = module(256, 1e-6).to(device, torch.bfloat16), randn(16, 256, dtype=torch.bfloat16)
    norm.weight.normal_()
    assert (opweld.rms_norm(x, norm.weight, 1e-6, **CAST_ORDERS[module]) != norm(x)).float().mean() < 0.002


def test_layer_norm_is_torchs(randn):
    def fused(x, residual, weight, bias):
        return opweld.layer_norm(x, (3, 8), weight, bias), *opweld.add_layer_norm(x, residual, 8, weight[0], eps=0.1)

    def unfused(x, residual, weight, bias):
        return F.layer_norm(x, (3, 8), weight, bias), F.layer_norm(x + residual, (8,), weight[0], eps=0.1), x + residual

    assert_same_behaviour(fused, unfused, (randn(5, 3, 8), randn(5, 3, 8), randn(3, 8), randn(3, 8)))


@pytest.mark.parametrize("width", [100, 20000])
def test_layer_norm_survives_a_large_mean(width, randn):
    x = randn(2, width, grad=False) + 1000
    torch.testing.assert_close(
        opweld.layer_norm(x, width), F.layer_norm(x.double(), (width,)).float(), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("width", [7, 64, 200, 20000])
def test_layer_norm_of_a_constant_row_is_zero(width, randn):
    x = (100 * randn(8, 1, grad=False)).repeat(1, width)
    assert not opweld.layer_norm(x, width).any()


def test_layer_norm_of_one_column_has_no_slope(randn):
    x = randn(50, 1)
    opweld.layer_norm(x, 1, randn(1), randn(1), 1e-6).backward(randn(50, 1, grad=False))
    assert not x.grad.any()


@pytest.mark.parametrize("leading", [(2, 1, 1), (2, 3, 5), (1, 3, 1), (5,), ()], ids=str)
def test_a_modulated_norm_is_the_written_out_one(leading, randn):
    x, residual = randn(2, 2, 3, 5, 24, grad=False)
    gate, scale, shift = randn(*leading, 72, grad=False).chunk(3, -1)
    total = residual + gate * x
    expected = F.layer_norm(total, (24,), eps=1e-6) * (1 + scale) + shift
    torch.testing.assert_close(opweld.add_modulated_norm(x, residual, gate, scale, shift, 1e-6), (expected, total))
    torch.testing.assert_close(
        opweld.modulated_norm(x, scale, None, 0.1, center=False, scale_offset=0.0),
        F.rms_norm(x, (24,), eps=0.1) * scale,
    )


def test_a_modulated_norm_says_that_it_has_no_gradient(randn):
    with pytest.raises(RuntimeError, match="modulated_norm has no gradient for x"):
        opweld.modulated_norm(randn(3, 8), randn(8, grad=False), None, 1e-6).sum().backward()
