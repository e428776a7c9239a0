"""Hyper-connections, at the edges that drawn samples rarely reach."""

import pytest
import torch

import opweld


@pytest.mark.parametrize(("weight", "gate"), [(-torch.inf, 0), (torch.inf, 1)])
def test_an_infinite_float32_weight_saturates_its_gate(weight, gate, device):
    streams = torch.ones(1, 4, 16, dtype=torch.bfloat16, device=device)
    weights = torch.full((4, 64), weight, device=device)
    base, scale = torch.zeros(4, device=device), torch.ones(1, device=device)
    out = opweld.hyper_head(streams, weights, base, scale)
    torch.testing.assert_close(out, torch.full_like(out, 4 * gate))
