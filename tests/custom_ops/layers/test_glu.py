"""The gated activations against torch's own."""

import pytest
import torch
import torch.nn.functional as F

import opweld
from tests.graph_passes.harness import assert_same_behaviour

pytestmark = pytest.mark.newest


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
