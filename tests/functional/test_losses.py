"""The public losses over an output layer, against the same sums over all the logits."""

import pytest
import torch
import torch.nn.functional as F

import opweld
from tests.graph_passes.harness import assert_close


def leaves(device, *shapes):
    torch.manual_seed(0)
    return [(torch.randn(shape, device=device) / 2).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("ignored", ["none", "some", "all"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_log_probs_with_a_temperature_and_ignored_rows(is_frozen, ignored, device):
    x, weight = leaves(device, (2, 9, 24), (300, 24))
    targets, inputs = torch.randint(300, (2, 9), device=device), [x] if is_frozen else [x, weight]
    weight.requires_grad_(not is_frozen)
    counts = torch.rand(2, 9, device=device) >= {"none": 0, "some": 0.5, "all": 1}[ignored]
    found = opweld.linear_log_probs(x, weight, targets.where(counts, -100), temperature=0.7, most_logits=2000)
    log_p = (F.linear(x, weight) / 0.7).log_softmax(-1)
    expected = [log_p.gather(-1, targets[..., None])[..., 0] * counts, -(log_p.exp() * log_p).sum(-1) * counts]
    assert found.top_token.equal(log_p.argmax(-1).where(counts, -1))
    assert_close(found[:2], expected)
    for which in ([0], [1], [0, 1]):
        totals = (sum(each[index].square().sum() for index in which) for each in (found, expected))
        assert_close(*(torch.autograd.grad(total, inputs, retain_graph=True) for total in totals))


@pytest.mark.parametrize("reverse", [False, True])
def test_only_the_student_learns_from_a_divergence(reverse, device):
    operands = leaves(device, (2, 5, 24), (300, 24), (2, 5, 40), (300, 40))
    found = opweld.linear_kl_div(*operands, temperature=2.0, reverse=reverse, most_logits=1300)
    student, teacher = ((F.linear(*pair) / 2).log_softmax(-1) for pair in (operands[:2], operands[2:]))
    q, p = (teacher, student) if reverse else (student, teacher)
    expected = F.kl_div(q, p, reduction="none", log_target=True).sum(-1)
    found.sum().backward()
    assert_close(
        [found, *(each.grad for each in operands[:2])], [expected, *torch.autograd.grad(expected.sum(), operands[:2])]
    )
    assert operands[2].grad is operands[3].grad is None


def test_bad_arguments_are_named(device):
    (x, weight), targets = leaves(device, (3, 8), (5, 8)), torch.zeros(3, dtype=torch.int64, device=device)
    with pytest.raises(ValueError, match="temperature is 0"):
        opweld.linear_log_probs(x, weight, targets, temperature=0)
    with pytest.raises(ValueError, match="targets"):
        opweld.linear_log_probs(x, weight, targets[:2])
    with pytest.raises(ValueError, match="teacher_weight"):
        opweld.linear_kl_div(x, weight, x, weight[:4])


def test_experts_cast_under_autocast(device):
    x, w13, w2, weights, bias = operands = leaves(device, (5, 32), (3, 64, 32), (3, 32, 32), (5, 2), (3, 32))
    ids = torch.rand(5, 3, device=device).topk(2).indices
    with torch.autocast(device, torch.bfloat16):
        found = opweld.fused_moe(x, w13, w2, weights, ids, b2=bias)
    assert found.equal(opweld.fused_moe(x.bfloat16(), w13.bfloat16(), w2.bfloat16(), weights, ids, b2=bias.bfloat16()))
    assert all(each.dtype == torch.float32 for each in torch.autograd.grad(found.sum(), operands))
