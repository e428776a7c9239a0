"""The linear layer with its cross-entropy, against torch's own two calls."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld.custom_ops.gemm.cross_entropy.products import Head
from tests.graph_passes.harness import assert_same_behaviour

CLASSES = 300


@pytest.fixture
def operands(randn, device):
    target = torch.tensor([[0, 299, -100], [128, 127, 256]], device=device)
    return randn(2, 3, 8), randn(CLASSES, 8), target, randn(CLASSES)


def in_torch(x, weight, target, bias, **options):
    loss = F.cross_entropy(F.linear(x, weight, bias).flatten(0, 1), target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


@pytest.mark.parametrize("most_logits", [1, 1 << 20])
@pytest.mark.parametrize("options", [{}, {"reduction": "sum", "label_smoothing": 0.2}, {"reduction": "none"}], ids=str)
def test_agrees_with_torch(options, most_logits, operands):
    ours = partial(opweld.linear_cross_entropy, most_logits=most_logits, **options)
    assert_same_behaviour(ours, partial(in_torch, **options), operands)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_operand(frozen, operands):
    operands[frozen].requires_grad_(False)
    assert_same_behaviour(partial(opweld.linear_cross_entropy, most_logits=1), in_torch, operands)


def test_classes_ruled_out_by_the_bias(operands):
    """Forward starts with a slice of nothing but -inf."""
    x, weight, target, bias = operands
    bias = bias.detach().masked_fill(torch.arange(CLASSES, device=bias.device) >= 200, -torch.inf)
    operands = (x, weight, target.clamp(max=199), bias)
    assert_same_behaviour(partial(opweld.linear_cross_entropy, most_logits=1), in_torch, operands)


def test_backward_leaves_what_was_saved_for_a_second_one(operands):
    loss = opweld.linear_cross_entropy(*operands, most_logits=1)
    first, second = (torch.autograd.grad(loss, operands[1], retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_only_a_slice_of_the_logits_is_kept(operands):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        opweld.linear_cross_entropy(*operands, most_logits=6 * 128)
    assert (6, 128) in saved and (6, CLASSES) not in saved


def test_a_target_out_of_range_shows_as_nan(operands):
    x, weight, target, bias = operands
    target[0] = torch.tensor([-1, CLASSES, 2**40])
    losses = opweld.linear_cross_entropy(x, weight, target, bias, reduction="none")
    assert losses.isnan().tolist() == [[True] * 3, [False] * 3]


def test_follows_autocast(operands, device):
    with torch.autocast(device, torch.bfloat16):
        assert_same_behaviour(opweld.linear_cross_entropy, in_torch, operands, precision=torch.bfloat16)


def test_bad_input(operands):
    x, weight, target, _ = operands
    with pytest.raises(ValueError, match=r"target is of shape \[6\], but must be of shape \[2, 3\]"):
        opweld.linear_cross_entropy(x, weight, target.flatten())
    with pytest.raises(ValueError, match="reduction is 'max'"):
        opweld.linear_cross_entropy(x, weight, target, reduction="max")


@pytest.mark.parametrize("scale", [1.0, 0.7])
def test_large_logits_do_not_blur_the_probabilities(scale, device):
    """Two classes tie, far above the third."""
    x, weight = torch.ones(1, 1, device=device), torch.tensor([[5e4], [5e4], [0.0]], device=device, requires_grad=True)
    loss = opweld.linear_cross_entropy(x, weight, torch.tensor([2], device=device), logit_scale=scale)
    (grad,) = torch.autograd.grad(loss, weight)
    assert grad.flatten().tolist() == pytest.approx([scale / 2, scale / 2, -scale], rel=1e-6)


def test_smoothing_does_not_round_at_the_size_of_the_logits(device):
    x, weight = torch.ones(1, 1, device=device), torch.full((2, 1), 54322.0, device=device)
    loss = opweld.linear_cross_entropy(x, weight, torch.tensor([1], device=device), label_smoothing=0.1)
    assert loss.item() == pytest.approx(math.log(2), rel=1e-6)


def test_backward_takes_its_statistics_from_the_logits_that_it_computes(randn, device, monkeypatch):
    """A product that is cut another way may round another way. Here the two ways differ by 1 in every logit."""
    x, weight, target = randn(6, 8), randn(CLASSES, 8, grad=False), torch.arange(6, device=device)

    def gradient():
        found = opweld.linear_log_probs(x, weight, target, most_logits=2 * CLASSES)
        return torch.autograd.grad((found.log_probs + found.entropy).sum(), x)[0]

    expected, logits = gradient(), Head.logits
    monkeypatch.setattr(Head, "logits", lambda head, *rest: logits(head, *rest).add_(len(head.x) < len(x)))
    torch.testing.assert_close(gradient(), expected, rtol=1e-4, atol=1e-5)
