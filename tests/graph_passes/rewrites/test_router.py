import math

import pytest
import torch
import torch.nn.functional as F

from tests.graph_passes.harness import Recorder, assert_same_behaviour, cases, check, observe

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


FAR_APART = {
    "underflow": [-math.inf, -900.0, -800.0, 0.0, -150.0, -120.0],
    "too close for their exponentials": [1e-9, 3e-9, 2e-9, -1e-9, 5e-9, 4e-9],
    "masked": [-math.inf, -math.inf, 3.0, -math.inf, -2e38, 2e38],
    "infinity": [0.0, 1.0, 2.0, 3.0, math.inf, 4.0],
    "NaN": [0.0, 1.0, 2.0, 3.0, math.nan, 4.0],
}


@pytest.mark.usefixtures("either_path")
def test_a_softmax_after_topk_has_no_say_in_the_choice(device):
    logits, recorder = torch.tensor([*FAR_APART.values()], device=device, requires_grad=True), Recorder()
    ours, eagers = (observe(f, (logits, None)) for f in (torch.compile(gpt_oss, backend=recorder), gpt_oss))
    assert recorder.fused == ONE and ours[0][1][0].tolist() == [3, 5, 4]
    torch.testing.assert_close(ours, eagers, equal_nan=True)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("score", [lambda x: x.softmax(-1), lambda x: F.softplus(x).sqrt()], ids=["softmax", "root"])
def test_scores_below_the_normal_floats_keep_their_order(score, device):
    logits = torch.tensor([[-99.0, -97.0, -200.0, 0.0, -95.0, -93.0]], device=device)
    check(lambda logits: tuple(score(logits).topk(K)), logits, fused=ONE)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_saturated_scores_give_one_of_the_results_that_torch_allows(dtype, device):
    def program(logits):
        return tuple(logits.sigmoid().topk(K))

    logits = torch.tensor([[0, 30, 7, 90, 8, 40, 50, 9], [-200, -300, 1, -400, -500, -600, -700, -150]])
    logits, recorder = logits.to(device, dtype), Recorder()
    values, ids = torch.compile(program, backend=recorder)(logits)
    assert recorder.fused == ONE and all(len(set(row)) == K for row in ids.tolist())
    assert torch.equal(logits.sigmoid().gather(1, ids), program(logits)[0])
    torch.testing.assert_close(values, program(logits)[0])


@pytest.mark.parametrize("index", [-1, E])
def test_a_given_expert_out_of_range_still_fails(index):
    """On the CPU, since a failed assertion would end a GPU's context."""
    recorder = Recorder()
    compiled = torch.compile(lambda logits, ids: renormalized(logits.softmax(-1).gather(-1, ids)), backend=recorder)
    with pytest.raises(RuntimeError, match="an index of gather is out of range"):
        compiled(torch.randn(1, E), torch.tensor([[1, index, 2]]))
    assert recorder.fused == ONE


def dropped_as_nan(logits, bias):
    return best_groups(logits.softmax(-1), top2_sum, math.nan).topk(K).values.isnan()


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
    "dropped groups rank first": (dropped_as_nan, "groups that it drops"),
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
