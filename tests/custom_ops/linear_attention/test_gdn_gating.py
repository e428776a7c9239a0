"""The gates of a gated delta net against transformers: the two before the rule, and the one on the norm after it."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import opweld
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.testing.accuracy import assert_accurate, poisoned_allocations

HIDDEN, HEADS, EPS = 320, 3, 1e-6
# A few tokens are multiplied and summed, and more go to the tensor cores.
both_paths = pytest.mark.parametrize("tokens", [2, 19])


def with_weight(norm, weight):
    norm.weight = torch.nn.Parameter(weight, requires_grad=False)
    return norm


@both_paths
def test_gates_from_alternating_rows_of_one_weight_after_transformers_norm(tokens, randn):
    def unfused(x, ba, A_log, dt_bias, gain):
        normed = with_weight(qwen.Qwen3_5RMSNorm(HIDDEN, EPS), gain)(x)
        b, a = F.linear(normed, ba).unflatten(-1, (HEADS, 2)).unbind(-1)
        return normed, -A_log.float().exp() * F.softplus(a.float() + dt_bias), b.sigmoid().float()

    shapes = (1, tokens, HIDDEN), (2 * HEADS, HIDDEN), (HEADS,), (HEADS,), (HIDDEN,)
    x, ba, *rest = (randn(*shape, dtype=torch.bfloat16, grad=False) for shape in shapes)
    ba *= HIDDEN**-0.5
    with poisoned_allocations():
        ours = opweld.gdn_norm_gating_proj(x, ba[1::2], ba[::2], *rest, EPS)
    exact = unfused(*(tensor.double() for tensor in (x, ba, *rest)))
    for results in zip(("normed", "g", "beta"), ours, unfused(x, ba, *rest), exact, strict=True):
        assert_accurate(*results)


@both_paths
def test_gates_far_from_zero_keep_their_relative_accuracy(tokens, device):
    x, zeros = torch.ones(tokens, 1, device=device), torch.zeros(4, device=device)
    logits = torch.tensor([-30.0, -12.0, 30.0, 500.0], device=device)
    g, beta = opweld.gdn_gating_proj(x, logits[:, None], logits[:, None], zeros, zeros)
    torch.testing.assert_close(g, -F.softplus(logits).expand_as(g), rtol=1e-5, atol=0)
    torch.testing.assert_close(beta, logits.sigmoid().expand_as(g), rtol=1e-5, atol=0)


@both_paths
def test_a_steep_rate_of_decay_keeps_its_bits(tokens, device):
    x, log_rates = torch.ones(tokens, 1, device=device), torch.linspace(10, 80, 16, device=device)
    weight = torch.full((16, 1), 64.0, device=device)  # Its softplus is itself.
    g, _ = opweld.gdn_gating_proj(x, weight, weight, log_rates, torch.zeros_like(log_rates))
    torch.testing.assert_close(g.double(), -64 * log_rates.double().exp().expand_as(g), rtol=2e-7, atol=0)


def test_gated_norm_is_transformers_and_reads_a_part_of_a_projection_in_place(randn):
    x, projected, weight = (
        randn(*shape, dtype=torch.bfloat16, grad=False) for shape in ((2, 5, HEADS, 128), (2, 5, 8, 128), (128,))
    )
    gate, launches = projected[:, :, -HEADS:], []
    with intercepted_launches(launches.append):
        opweld.gated_rms_norm(x, gate, weight, EPS)
    assert launches[0].arguments["gate"][0].data_ptr() == gate.data_ptr()

    eager = with_weight(qwen.Qwen3_5RMSNormGated(128, EPS), weight)(x, gate)
    exact = with_weight(qwen.Qwen3_5RMSNormGated(128, EPS), weight.double())(x.double(), gate.double())
    assert_accurate("y", opweld.gated_rms_norm(x, gate, weight, EPS, round_before_weight=True), eager, exact)
