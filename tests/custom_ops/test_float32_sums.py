"""Sums in true float32, which the interpreter is made to add up in a GPU's order."""

import numpy
import pytest
import torch
from triton.runtime import interpreter

import opweld
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.linear_attention.delta.reference import recurrent_gated_delta_rule
from opweld.testing.accuracy import assert_meets_contract
from opweld.testing.drawing import SeededDraw
from opweld.testing.extremes import assert_withstands, extremes_of
from tests.marks import slow_among

DEPTH = 8192


def term_by_term(builder, left, right, sums, *settings):
    total = sums.data
    for term in range(left.data.shape[-1]):
        exact = left.data[..., term, None].astype(numpy.float64) * right.data[..., term, None, :] + total
        total = exact.astype(total.dtype)
    return interpreter.TensorHandle(total, sums.dtype.scalar)


def by_doubling(scan, values):
    sums = values.handle.data.copy()
    for level in range(len(sums).bit_length() - 1):
        sums[1 << level :] = sums[1 << level :] + sums[: -(1 << level)]
    return [scan.to_tensor(sums, dtype=values.dtype)]


def gate_up(rows):
    return lambda new: {"x": new(rows, DEPTH), "gate_weight": new(32, DEPTH) / 90, "up_weight": new(32, DEPTH) / 90}


def one_expert(rows, inputs):
    def make(new):
        x = new(rows, inputs)
        return {"x": x, "weight": new(1, 32, inputs), "sizes": torch.tensor([rows], device=x.device)}

    return make


CALLS = {
    "gated, few rows": ("fused_gate_up", gate_up(4)),
    "gated, many rows": ("fused_gate_up", gate_up(37)),
    "plain, with too many tiles to split": (
        "matmul",
        lambda new: {"input": new(40, 16, 2048), "other": new(40, 2048, 16)},
    ),
    "a deep expert": ("group_gemm", one_expert(16, DEPTH)),
    "an expert's many rows": ("group_gemm", one_expert(DEPTH, 16)),
}


@pytest.mark.parametrize("call", slow_among(CALLS, {"plain, with too many tiles to split"}))
def test_a_long_sum_is_as_accurate_as_torchs(call, randn, monkeypatch):
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", term_by_term)
    name, make_arguments = CALLS[call]
    assert_meets_contract(CASES[name], make_arguments(lambda *shape: randn(*shape, grad=False)))


def test_a_prefix_is_scored_as_accurately_as_by_torch(device, monkeypatch):
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", term_by_term)
    case, draw = CASES["typhoon_mla"], SeededDraw("typhoon_mla 99", torch.float32, device)
    (outliers,) = extremes_of(case, draw, case.sample(draw), ["outliers"])
    assert_withstands(case, outliers)


def test_gentle_decays_after_steep_ones_keep_their_bits(randn, device, monkeypatch):
    monkeypatch.setattr(interpreter.ScanOps, "cumsum", by_doubling)
    q, k, v = randn(3, 1, 32, 1, 16, grad=False)
    g = -torch.rand(1, 32, 1, device=device) / 16
    g[:, :8] -= 100
    inputs, settings = (q, k, v, g, torch.full_like(g, 0.5)), {"use_qk_l2norm_in_kernel": True}
    ours, _ = opweld.chunk_gated_delta_rule(*inputs, **settings)
    exact, _ = recurrent_gated_delta_rule(*(x.double() for x in inputs), **settings)
    assert (ours - exact).norm() < 1e-6 * exact.norm()
