import math

import pytest
import torch
import torch.nn.functional as F

from tests.graph_passes.harness import Recorder, assert_same_behaviour, cases, check

T, E, K = 11, 16, 3
ONE = {"router": 1}


def renormalized(weights, eps=0.0):
    return weights / (weights.sum(dim=-1, keepdim=True) + eps)


def best_groups(choice, rate, fill, kept=2, spread=lambda marks: marks.unsqueeze(-1)):
    ratings = rate(choice.view(-1, 4, 4))
    marks = torch.zeros_like(ratings)
    marks.scatter_(1, ratings.topk(kept, dim=-1)[1], 1)
    return choice.masked_fill(~spread(marks).expand(-1, 4, 4).reshape(-1, E).bool(), fill)


def top2_sum(groups):
    return groups.topk(2, dim=-1)[0].sum(dim=-1)


def qwen(logits, bias):
    weights, ids = torch.topk(F.softmax(logits, dim=-1, dtype=torch.float), K, dim=-1)
    weights /= weights.sum(dim=-1, keepdim=True)
    return weights, ids


def gpt_oss(logits, bias):
    best = logits.topk(K)
    return best.values.softmax(-1), best.indices


def deepseek_v2(logits, bias, k=K, kept=2):
    choice = best_groups(logits.softmax(-1), lambda groups: groups.max(dim=-1).values, 0.0, kept)
    weights, ids = choice.topk(k)
    return weights * 1.5, ids


def deepseek_v3(logits, bias, fill=-math.inf, **grouping):
    scores = logits.sigmoid()
    ids = best_groups(scores + bias, top2_sum, fill, **grouping).topk(K)[1]
    return renormalized(scores.gather(1, ids), 1e-20) * 2.5, ids


def deepseek_v4(logits, bias):
    scores = F.softplus(logits).sqrt()
    ids = torch.topk(scores + bias, K, dim=-1).indices
    return renormalized(scores.gather(1, ids), 0.25) * 1.5, ids


def hashed(logits, bias):
    ids = torch.arange(T * K, device=logits.device).view(T, K) * 5 % E
    return renormalized(logits.sigmoid().gather(-1, ids))


def raw_weights_too(logits, bias):
    weights, ids = logits.softmax(-1).topk(K)
    return renormalized(weights), weights, ids


VARIANTS = {
    "softmax": lambda logits, bias: tuple(logits.softmax(-1).topk(K)),
    "weights alone": lambda logits, bias: logits.sigmoid().topk(K).values,
    "3-D": lambda logits, bias: qwen(logits[:10].view(2, 5, E), bias),
    "qwen": qwen,
    "gpt-oss": gpt_oss,
    "deepseek-v2": deepseek_v2,
    "deepseek-v3": deepseek_v3,
    "deepseek-v3, finite fill": lambda logits, bias: deepseek_v3(logits, bias, fill=-50.0),
    "deepseek-v4": deepseek_v4,
    "hashed": hashed,
    "raw weights too": raw_weights_too,
}


@pytest.mark.parametrize("program", **cases(VARIANTS))
def test_variants(program, randn):
    check(program, randn(T, E), randn(E, grad=False), fused=ONE)


def scores_too(logits, bias):
    scores = logits.softmax(-1)
    return *scores.topk(K), scores


def strided_groups(logits, bias):
    return deepseek_v3(logits, bias, spread=lambda marks: marks.unsqueeze(1))


def groups_by_half_row(logits, bias):
    scores = logits.sigmoid()
    ratings = scores.view(-1, 2, 4).amax(-1)
    marks = torch.zeros_like(ratings).scatter(1, ratings.topk(1)[1], 1)
    return tuple(scores.masked_fill(~marks[..., None].expand(-1, 2, 4).reshape(T, E).bool(), 0.0).topk(K))


NEAR_MISSES = {
    "groups by half row": (groups_by_half_row, None),
    "smallest": (lambda logits, bias: tuple(logits.softmax(-1).topk(K, largest=False)), None),
    "tokens chosen": (lambda logits, bias: tuple(logits.softmax(-1).topk(K, dim=0)), None),
    "softmax over tokens": (lambda logits, bias: tuple(logits.softmax(0).topk(K)), None),
    "biased weights": (lambda logits, bias: tuple((logits.sigmoid() + bias).topk(K)), None),
    "another softplus": (lambda logits, bias: tuple(F.softplus(logits, beta=2).sqrt().topk(K)), None),
    "a plain lookup": (lambda logits, bias: logits.softmax(-1).gather(1, logits.argmin(1, keepdim=True)), None),
    "scores too": (scores_too, "also used elsewhere"),
    "strided groups": (strided_groups, "also used elsewhere"),
    "too few candidates": (lambda logits, bias: deepseek_v2(logits, bias, k=5, kept=1)[0], "groups that it drops"),
}


@pytest.mark.parametrize(("program", "reason"), **cases(NEAR_MISSES))
def test_near_misses(program, reason, randn):
    check(program, randn(T, E), randn(E, grad=False), fused={}, declined=reason, functionalize=False)


def test_a_sum_in_integers_is_no_renormalisation(randn):
    def program(logits):
        weights = logits.sigmoid().topk(K).values
        return weights / (weights.sum(-1, True, dtype=torch.int64) + 1)

    recorder = check(program, randn(T, E, grad=False), fused=ONE)
    assert not recorder.argument("moe_route", "renormalize")


def test_a_number_of_groups_that_changes_is_not_kept(randn):
    def program(logits, like):
        scores = logits.sigmoid()
        groups = scores.view(T, like.shape[0], -1)
        ratings = groups.amax(-1)
        marks = torch.zeros_like(ratings).scatter(1, ratings.topk(1)[1], 1)
        return scores.masked_fill(~marks[..., None].expand_as(groups).reshape(T, 24).bool(), 0.0).topk(K).values

    recorder, logits = Recorder(functionalize=False), randn(T, 24)
    compiled = torch.compile(program, backend=recorder, fullgraph=True)
    for groups in (2, 3, 4, 6):
        assert_same_behaviour(compiled, program, (logits, randn(groups, grad=False)))
    assert recorder.fused["router"] > 1
