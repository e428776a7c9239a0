import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.graph_passes.harness import Recorder, assert_close, cases, check

# As many tokens as experts, so that no mix-up of the two shows in a shape.
T, E, H, WIDTH = 4, 4, 32, 16


@pytest.fixture
def layer(randn):
    shapes = [(T, H), (E, H, 2 * WIDTH), (E, WIDTH, H), (T, E)]
    return [(randn(*shape, grad=False) / 2).requires_grad_() for shape in shapes]


def same(x):
    return x


def tiled(x):
    return x.repeat(E, 1)


def dense(x, w13, w2, logits, k=2, blank=-math.inf, pick=same, by_expert=torch.t, copy=tiled, shift=same, dim=0):
    top, ids = logits.topk(k, dim=1)
    scores = torch.full_like(logits, blank).scatter_(1, pick(ids), top).float().sigmoid().to(x.dtype)
    rows = copy(x) * by_expert(scores).reshape(-1, 1)
    gate, up = shift(torch.bmm(rows.view(E, -1, H), w13)).chunk(2, dim=-1)
    return torch.bmm(up * F.silu(gate), w2).view(-1, H).reshape(E, -1, H).sum(dim)


@pytest.mark.parametrize(("k", "dtype", "dynamic"), [(1, torch.bfloat16, False), (2, torch.float32, True)])
def test_only_the_chosen_pairs_are_computed(k, dtype, dynamic, layer, randn):
    operands = (randn(7, H), *layer[1:3], randn(7, E))
    operands = [operand.detach().to(dtype).requires_grad_() for operand in operands]
    recorder = check(partial(dense, k=k), *operands, fused={"moe": 1}, dynamic=dynamic)
    assert recorder.argument("fused_moe", "topk_ids").shape == (7 * k, 1)


@torch.no_grad()
def test_an_expert_that_no_token_chose_is_not_read(layer):
    x, w13, w2, logits = layer
    logits[:, 2], recorder = -9, Recorder()
    expected = dense(x, w13, w2, logits)
    w13[2], w2[2] = math.nan, math.inf
    assert_close([torch.compile(dense, backend=recorder)(x, w13, w2, logits)], [expected])
    assert recorder.fused == {"moe": 1}


def overwritten(ids):
    ids[:, 0] = ids[:, 1]
    return ids


def raised(scores):
    scores[0].add_(1)
    return scores.t()


NEAR_MISSES = {
    "other experts have a score": ({"blank": -3.0}, None),
    "scores by token": ({"by_expert": same}, None),
    "tokens repeated in place": ({"copy": lambda x: x.repeat_interleave(E, dim=0)}, None),
    "tokens tiled sideways": ({"copy": lambda x: x.repeat(1, E).view(-1, H)}, None),
    "a bias": ({"shift": lambda projected: projected + 1}, None),
    "summed over tokens": ({"dim": 1}, None),
    "an expert named twice": ({"pick": torch.zeros_like}, None),
    "ids overwritten": ({"pick": overwritten}, "modified midway"),
    "ids overwritten and copied": ({"pick": lambda ids: overwritten(ids).clone()}, "modified midway"),
    "scores overwritten": ({"by_expert": raised}, "used elsewhere"),
}


@torch.no_grad()
@pytest.mark.parametrize(("changes", "reason"), **cases(NEAR_MISSES))
def test_near_misses(changes, reason, layer):
    check(partial(dense, **changes), *layer, fused={"glu": 1}, declined=reason, functionalize=False)
