"""The norms, rotary embedding and gated activations against torch's and transformers' own."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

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


@pytest.mark.parametrize("tables", [2, 1], ids=["own positions", "shared positions"])
def test_rope_on_the_tail_of_wider_heads(tables, randn):
    q, k = (randn(2, 5, heads, 192, grad=False).transpose(1, 2) for heads in (4, 2))
    cos, sin = randn(2, tables, 5, 64, grad=False)
    expected = apply_rotary_pos_emb(q[..., 128:], k[..., 128:], cos, sin)
    torch.testing.assert_close(opweld.rope(q[..., 128:], k[..., 128:], cos, sin), expected)
    whole, absent = opweld.rope(q, None, cos, sin, start=128)
    assert absent is None and torch.equal(whole[..., :128], q[..., :128])
    torch.testing.assert_close(whole[..., 128:], expected[0])


def test_interleaved_rope_multiplies_complex_numbers(randn):
    q, angles = randn(1, 2, 5, 8, grad=False), randn(5, 4, grad=False)
    turned = torch.view_as_complex(q.unflatten(-1, (4, 2))) * torch.polar(torch.ones_like(angles), angles)
    rotated, _ = opweld.rope(q, None, angles.cos(), angles.sin(), "interleaved")
    torch.testing.assert_close(rotated, torch.view_as_real(turned).flatten(-2))


def gpt_oss_gate(gate, up):
    gate = gate.clamp(max=1.0)
    return (up.clamp(-1.0, 1.0) + 1) * gate * torch.sigmoid(1.702 * gate)


GATES = {
    "swiglu": (opweld.swiglu, lambda gate, up: F.silu(gate) * up),
    "geglu": (opweld.geglu, lambda gate, up: F.gelu(gate) * up),
    "geglu tanh": (lambda *x: opweld.geglu(*x, "tanh"), lambda gate, up: F.gelu(gate, approximate="tanh") * up),
    "gpt-oss": (lambda *x: opweld.gated_activation(*x, alpha=1.702, limit=1.0, up_offset=1.0), gpt_oss_gate),
}


@pytest.mark.parametrize(("fused", "unfused"), GATES.values(), ids=GATES)
def test_gates_are_torchs_out_to_the_tails(fused, unfused, randn, device):
    tails = torch.tensor([-1e4, -90.0, -0.0, 90.0], device=device)
    assert_same_behaviour(fused, unfused, (torch.cat((randn(60), tails)), randn(64)))
    assert fused(tails * torch.nan, tails).isnan().all()


def test_gradients_at_exactly_the_limit_are_eagers(device):
    values = torch.tensor([-7.0, 1.0, 7.0, 8.0], device=device)
    gate, up = (x.clone().requires_grad_() for x in torch.meshgrid(values, values, indexing="ij"))
    ours = opweld.gated_activation(gate, up, limit=7.0)
    eager = torch.nn.functional.silu(gate.clamp(max=7)) * up.clamp(-7, 7)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), (gate, up)) for out in (ours, eager)))


def test_the_slope_of_gelus_tanh_form_keeps_its_bits_where_it_nears_one(device):
    gate = torch.linspace(3, 6, 256, device=device, requires_grad=True)
    (ours,) = torch.autograd.grad(opweld.gated_activation(gate, torch.ones_like(gate), "gelu_tanh").sum(), gate)
    (exact,) = torch.autograd.grad(F.gelu(gate.double(), approximate="tanh").sum(), gate)
    assert (ours - exact).abs().max() < 5e-7


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_a_shut_gelu_makes_nan_of_an_infinite_factor(approximate, device):
    gate = torch.tensor([-20.0, -9.0, -7.5, -6.5, -4.0, 1.0], device=device)
    up = torch.full_like(gate, torch.inf)
    ours = opweld.gated_activation(gate, up, "gelu_tanh" if approximate == "tanh" else "gelu")
    torch.testing.assert_close(ours, F.gelu(gate, approximate=approximate) * up, equal_nan=True)
