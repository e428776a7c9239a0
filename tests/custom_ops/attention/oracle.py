"""Attention for one sequence at a time, sharing no code with the ops, as the oracle of the compatible interfaces."""

import math

import pytest
import torch

from opweld.testing.accuracy import poisoned_allocations, with_rounded_terms
from opweld.testing.bounds import Trial, assert_within_bounds


def attend(q, k, v, scale=None, causal=False, window=(-1, -1), softcap=0.0, slopes=None, bias=None, top_left=False):
    """Takes [S, heads, D]. Returns that and the [heads, S] log-sum-exp, which are 0 and +inf for a row with no key."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k).to(torch.promote_types(q.dtype, torch.float32))
    scores = scores * (scale or q.shape[2] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    own_keys = torch.arange(len(q), device=q.device)[:, None] + (0 if top_left else len(k) - len(q))
    ahead = torch.arange(len(k), device=q.device) - own_keys
    scores = scores if slopes is None else scores - slopes[:, None, None].to(scores.dtype) * ahead.abs()
    scores = scores if bias is None else scores + bias
    left, right = (math.inf if reach < 0 else reach for reach in window)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(-1).masked_fill(empty, 0).to(v.dtype), v)
    return out, scores.logsumexp(-1).masked_fill(empty[..., 0], math.inf)


def assert_matches(ours, oracle, operands):
    """Both map `operands` to tensors. These, and the first one's gradients, meet the accuracy contract."""

    def results(function, dtype):
        copies = [x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad) for x in operands]
        outputs, leaves = function(*copies), [x for x in copies if x.requires_grad]
        if not leaves:
            return [x.detach() for x in outputs]
        cotangent = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        return [x.detach() for x in (*outputs, *torch.autograd.grad(outputs[0], leaves, cotangent.to(outputs[0])))]

    dtype, exact = operands[0].dtype, results(oracle, torch.float64)
    if dtype == torch.float64:
        torch.testing.assert_close(results(ours, dtype), exact)
        return
    with poisoned_allocations():
        found = results(ours, dtype)
    triples = dict(enumerate(zip(found, results(oracle, dtype), exact, strict=True)))
    rounded = with_rounded_terms(lambda: dict(enumerate(results(oracle, torch.float64))), backward_sums=True)
    assert_within_bounds([Trial(triples, rounded)])


def in_each_dtype(cases, on_kernels):
    """All cases in float64, which is quick and tests an interface exactly, and the named ones on the kernels too."""
    chosen = [(name, torch.float64, "float64") for name in cases] + [
        (name, torch.bfloat16, "kernels") for name in on_kernels
    ]
    return pytest.mark.parametrize(
        ("case", "dtype"), [pytest.param(cases[name], dtype, id=f"{name}-{label}") for name, dtype, label in chosen]
    )
