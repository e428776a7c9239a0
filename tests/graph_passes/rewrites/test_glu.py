import math

import pytest
import torch
import torch.nn.functional as F

from tests.graph_passes.harness import cases, check

ONE = {"glu": 1}


def gelu_tanh(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def gpt_oss(gate, up):
    gate, up = gate.clamp(min=None, max=0.7), up.clamp(min=-0.7, max=0.7)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


SPELLINGS = {
    "swiglu": (lambda g, u: F.silu(g) * u, "silu", None),
    "up first": (lambda g, u: torch.mul(u, F.silu(g)), "silu", None),
    "in place": (lambda g, u: F.silu(g * 2, inplace=True).mul_(u), "silu", None),
    "sigmoid": (lambda g, u: g.sigmoid() * g * u, "silu", None),
    "chunks": (lambda g, u: F.silu(g.chunk(2, -1)[0]) * g.chunk(2, -1)[1], "silu", None),
    "geglu": (lambda g, u: F.gelu(g) * u, "gelu", None),
    "erf": (lambda g, u: g * 0.5 * (1 + torch.erf(g / math.sqrt(2))) * u, "gelu", None),
    "tanh geglu": (lambda g, u: F.gelu(g, approximate="tanh") * u, "gelu_tanh", None),
    "tanh": (lambda g, u: gelu_tanh(g) * u, "gelu_tanh", None),
    "gpt-oss": (gpt_oss, "silu", 0.7),
    "deepseek-v4": (lambda g, u: F.silu(g.clamp(max=0.7)) * u.clamp(-0.7, 0.7), "silu", 0.7),
    "unequal limits": (lambda g, u: F.silu(g.clamp(max=0.7)) * u.clamp(-0.5, 0.5), "silu", None),
    "gate clamped below": (lambda g, u: F.silu(g.clamp(-0.7, 0.7)) * u.clamp(-0.7, 0.7), "silu", None),
}


@pytest.mark.parametrize(("program", "activation", "limit"), **cases(SPELLINGS))
def test_spellings(program, activation, limit, randn):
    recorder = check(program, randn(2, 7, 96), randn(2, 7, 96), fused=ONE)
    assert recorder.argument("gated_activation", "activation") == activation
    assert recorder.argument("gated_activation", "limit") == limit


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_upcast_operands(out_dtype, randn):
    gate, up = (randn(2, 7, 96, dtype=torch.bfloat16) for _ in range(2))
    recorder = check(lambda g, u: (F.silu(g.float()) * u.float()).to(out_dtype), gate, up, fused=ONE)
    assert recorder.argument("gated_activation", "gate").dtype == out_dtype


NEAR_MISSES = {
    "broadcast": (lambda g, u: F.silu(g) * u[0], None),
    "relu": (lambda g, u: F.relu(g) * u, None),
    "sigmoid of the other": (lambda g, u: g * u.sigmoid() * u, None),
    "another cubic": (lambda g, u: gelu_tanh(g, cubic=0.05) * u, None),
    "doubled": (lambda g, u: 2 * g * g.sigmoid() * u, None),
    "mixed dtypes": (lambda g, u: F.silu(g) * u.bfloat16(), "the gate is torch.float32"),
}


@pytest.mark.parametrize(("program", "reason"), **cases(NEAR_MISSES))
def test_near_misses(program, reason, randn):
    check(program, randn(2, 7, 96), randn(2, 7, 96), fused={}, declined=reason, functionalize=False)
