"""Attention's dropout. With equal scores and the identity for values, the output shows which scores were kept."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opweld
from opweld.custom_ops.common.dropout import dropout_mask
from opweld.flash_attn import flash_attn_func, flash_attn_varlen_func

LENGTH, RATE = 32, 0.25


def kept_by(attend, device):
    """Asserts that backward drops what forward did."""
    zeros = torch.zeros(1, 2, LENGTH, LENGTH, device=device)
    v = (zeros + torch.eye(LENGTH, device=device)).requires_grad_()
    weights = attend(zeros, zeros.clone(), v)
    (grad,) = torch.autograd.grad(weights, v, v.detach())
    kept = weights != 0
    torch.testing.assert_close(weights, kept / LENGTH / (1 - RATE))
    torch.testing.assert_close(grad, weights.mT)
    assert kept.float().mean().item() == pytest.approx(1 - RATE, abs=0.05)
    return kept


def attend(q, k, v):
    return opweld.scaled_dot_product_attention(q, k, v, dropout_p=RATE)


def checkpointed(q, k, v):
    return checkpoint(attend, q, k, v, use_reentrant=False)


def as_flash_attn(*operands):
    return flash_attn_func(*(x.transpose(1, 2) for x in operands), RATE).transpose(1, 2)


def as_varlen(*operands):
    totals = torch.tensor([0, LENGTH], device=operands[0].device)
    tokens = (x[0].transpose(0, 1) for x in operands)
    return flash_attn_varlen_func(*tokens, totals, totals, LENGTH, LENGTH, RATE).transpose(0, 1)[None]


@pytest.mark.parametrize("spelling", [attend, checkpointed, as_flash_attn, as_varlen])
def test_follows_torchs_seed(spelling, device):
    torch.manual_seed(1)
    first, second = kept_by(spelling, device), kept_by(spelling, device)
    torch.manual_seed(1)
    assert torch.equal(kept_by(attend, device), first)
    assert not torch.equal(first, second) and not torch.equal(first[0, 0], first[0, 1])


@pytest.mark.parametrize("spelling", [attend, checkpointed])
def test_through_inductor(spelling, device):
    compiled = torch.compile(spelling, fullgraph=True)
    torch.manual_seed(1)
    first, second = kept_by(compiled, device), kept_by(compiled, device)
    torch.manual_seed(1)
    assert torch.equal(kept_by(compiled, device), first) and not torch.equal(first, second)


@pytest.mark.gpu
def test_a_cuda_graph_draws_anew_at_each_replay():
    q, graph = torch.randn(1, 2, LENGTH, 64, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(q, q, q)
    results = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        graph.replay()
        results.append(out.clone())
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


def test_a_rate_of_one_drops_everything(randn):
    q = randn(1, 1, 5, 16)
    assert not opweld.scaled_dot_product_attention(q, q, q, dropout_p=1.0).any()


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_the_mask_looks_like_independent_draws(rate):
    """A mask made of a word for each row and column could have a low rank, or rectangles that give each other away."""
    size = 1024
    blank = torch.empty(size, 1)
    kept = dropout_mask(torch.ops.opweld.dropout_noise(blank, blank), size, rate).double()
    scores = (kept - (1 - rate)) / (rate * (1 - rate)) ** 0.5
    rectangles = scores[::2, ::2] * scores[::2, 1::2] * scores[1::2, ::2] * scores[1::2, 1::2]
    assert scores.mean().abs() < 4 / size and rectangles.mean().abs() < 8 / size
    for axis in (0, 1):
        assert (scores.sum(axis).var() / size).item() == pytest.approx(1, abs=0.2)
    # Independent entries of variance 1 give 2 * sqrt(size).
    assert torch.linalg.matrix_norm(scores, 2) < 2.1 * size**0.5
