"""The causal convolution against transformers', and the ways in which its two forms must agree."""

import itertools

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import opweld
from opweld.custom_ops.cases import CASES
from opweld.testing.accuracy import assert_accurate, assert_meets_contract, poisoned_allocations

CHANNELS, TAPS = 48, 4


@pytest.fixture
def values(randn):
    return lambda *shape, dtype=torch.bfloat16: randn(*shape, dtype=dtype, grad=False)


def test_prefill_is_transformers(values):
    x, weight, bias = values(2, 11, CHANNELS).mT, values(CHANNELS, TAPS), values(CHANNELS)
    with poisoned_allocations():
        ours = opweld.causal_conv1d(x, weight, bias)
    exact = qwen.causal_conv1d_fn(x.double(), weight.double(), bias.double(), "silu")
    assert_accurate("y", ours, qwen.causal_conv1d_fn(x, weight, bias, "silu"), exact)
    assert ours.mT.is_contiguous()


def test_decode_is_transformers(values):
    x, weight, history = values(2, CHANNELS, 1), values(CHANNELS, TAPS), values(2, CHANNELS, TAPS)
    theirs = history.clone()
    exact = qwen.causal_conv1d_update(x.double(), history.double(), weight.double(), None, "silu")
    eager = qwen.causal_conv1d_update(x, theirs, weight, None, "silu")
    assert_accurate("y", opweld.causal_conv1d_update(x, history, weight), eager, exact)
    assert torch.equal(history, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("columns", [3, 4, 20])
def test_decode_has_the_bits_of_prefill(columns, dtype, values):
    x, weight = values(1, 18, CHANNELS, dtype=dtype).mT, values(CHANNELS, TAPS, dtype=dtype)
    history, whole = x.new_zeros(1, CHANNELS, columns), opweld.causal_conv1d(x, weight)
    for tokens, expected in zip(x.split([1, 2, 1, 9, 5], 2), whole.split([1, 2, 1, 9, 5], 2), strict=True):
        assert torch.equal(opweld.causal_conv1d(tokens, weight, history=history), expected)
        assert torch.equal(opweld.causal_conv1d_update(tokens, history, weight), expected)


def test_a_history_takes_in_only_its_steps(values, device):
    x, weight, before = values(6, CHANNELS, 5), values(CHANNELS, TAPS), values(6, CHANNELS, TAPS)
    history, steps = before.clone(), torch.tensor([0, 1, 4, 5, -3, 2**40], device=device)
    out = opweld.causal_conv1d_update(x, history, weight, steps=steps)
    assert torch.equal(out, opweld.causal_conv1d(x, weight, history=before))
    for sequence, taken in enumerate([0, 1, 4, 5, 0, 5]):
        assert torch.equal(history[sequence], torch.cat([before[sequence], x[sequence, :, :taken]], 1)[:, -TAPS:])


def test_a_slot_out_of_range_reads_zeros_and_is_not_written(values, device):
    x, weight, guarded = values(4, CHANNELS, 2), values(CHANNELS, TAPS), values(5, CHANNELS, TAPS)
    expected, earlier = guarded.clone(), x.new_zeros(4, CHANNELS, TAPS)
    earlier[1], expected[3] = guarded[3], torch.cat([guarded[3, :, 2:], x[1]], 1)
    slots = torch.tensor([-1, 2, 3, 2**32], device=device)
    out = opweld.causal_conv1d_update(x, guarded[1:4], weight, state_indices=slots)
    assert torch.equal(out, opweld.causal_conv1d(x, weight, history=earlier))
    assert torch.equal(guarded, expected)


def test_varlen_sequences_are_as_if_alone_even_beside_a_nan(values, device):
    def results(x, grad, **options):
        out = opweld.causal_conv1d(x.requires_grad_(), weight, **options)
        return torch.stack([out.detach(), *torch.autograd.grad(out, x, grad)])

    x, grad, weight = values(1, 20, CHANNELS).mT, values(1, CHANNELS, 20), values(CHANNELS, TAPS)
    x[..., 8], grad[..., 7], bounds = torch.nan, torch.nan, [0, 1, 7, 7, 9, 20]
    spans = [slice(*span) for span in itertools.pairwise(bounds)]
    alone = torch.cat([results(x[..., span].clone(), grad[..., span]) for span in spans], -1)
    varlen = results(x, grad, cu_seqlens=torch.tensor(bounds, device=device))
    torch.testing.assert_close(varlen, alone, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("taps", [1, 4, 8])
def test_gradients_where_spans_meet_and_in_the_history(taps, values):
    arguments = {"x": values(1, 17, 16).mT, "weight": values(16, taps), "bias": values(16), "history": values(1, 16, 7)}
    assert_meets_contract(CASES["causal_conv1d"], arguments)


def test_no_history_is_a_history_of_zeros_even_to_a_nan_tap(values):
    x, weight = values(1, 2, CHANNELS).mT, values(CHANNELS, TAPS)
    weight[0, 0] = torch.nan
    expected = opweld.causal_conv1d(x, weight, history=x.new_zeros(1, CHANNELS, TAPS))
    assert expected[0, 0].isnan().all()
    torch.testing.assert_close(opweld.causal_conv1d(x, weight), expected, rtol=0, atol=0, equal_nan=True)
