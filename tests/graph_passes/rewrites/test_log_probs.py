"""The spellings of a token's log-probability under an output layer."""

import pytest
import torch
import torch.nn.functional as F

from tests.graph_passes.harness import ALWAYS, cases, check


def by_gather(logits, index):
    return logits.log_softmax(-1).gather(-1, index[..., None]).squeeze(-1)


def by_logsumexp(logits, index):
    return torch.gather(logits, 2, index.unsqueeze(-1)).squeeze(-1) - torch.logsumexp(logits, dim=-1)


def with_statistics(logits, index):
    log_p = F.log_softmax(logits, dim=-1, dtype=torch.float32)
    return log_p.gather(-1, index[..., None]), -(log_p.exp() * log_p).sum(-1), logits.argmax(-1, keepdim=True)


SPELLINGS = {
    "gather": by_gather,
    "logsumexp": by_logsumexp,
    "logsumexp, kept": lambda logits, index: logits.gather(-1, index[..., None]) - logits.logsumexp(-1, True),
    "shifted, with a temperature": lambda logits, index: by_gather(logits[:, :-1].float() / 0.7, index[:, 1:]),
    "the last tokens, capped": lambda logits, index: by_gather(5 * (logits / 5).tanh()[:, -3:, :], index[:, -3:]),
    "flattened": lambda logits, index: by_gather(logits[..., 1:, :].reshape(-1, 50), index[:, 1:].flatten()),
    "with the entropy and the top token": with_statistics,
}
LOSSES = {
    "nll_loss": lambda logits, index: F.nll_loss(logits.flatten(0, 1).log_softmax(1), index.flatten()),
    "classes second": lambda logits, index: F.cross_entropy(logits.transpose(1, 2), index, reduction="none"),
    "shifted": lambda logits, index: F.cross_entropy(logits[:, :-1].reshape(-1, 50), index[:, 1:].flatten()),
}
MISSES = {
    "several classes": lambda logits, index: logits.log_softmax(-1).gather(-1, index[..., None].expand(-1, -1, 2)),
    "fewer rows": lambda logits, index: logits.log_softmax(-1).gather(-1, index[:, :3, None]),
    "another axis": lambda logits, index: logits.log_softmax(1).gather(-1, index[..., None]),
    "some classes": lambda logits, index: by_gather(logits[..., :40], index % 40),
    "other logits": lambda logits, index: logits.gather(-1, index[..., None]) - (2 * logits).logsumexp(-1, True),
    "sliced after a reshape": lambda logits, index: by_gather(logits.view(7, 2, 50)[1:], index.view(7, 2)[1:]),
}


@pytest.fixture(params=[False, True], ids=["frozen", "trained"])
def operands(request, randn, device):
    return randn(2, 7, 16), randn(50, 16, grad=request.param), torch.randint(50, (2, 7), device=device)


def after_the_head(function):
    return lambda x, weight, index: function(F.linear(x, weight), index)


@pytest.mark.parametrize("function", **cases(SPELLINGS))
def test_spellings(function, operands):
    check(after_the_head(function), *operands, fused={"log_probs": 1})


@pytest.mark.parametrize("function", **cases(LOSSES))
def test_spellings_of_a_loss(function, operands):
    recorder = check(after_the_head(function), *operands, fused={"cross_entropy": 1})
    assert bool(recorder.calls("linear_log_probs_forward")) != operands[1].requires_grad


@pytest.mark.parametrize("function", **cases(MISSES))
def test_near_misses(function, operands):
    check(after_the_head(function), *operands, fused={})


def test_dynamic_lengths(operands):
    check(after_the_head(SPELLINGS["shifted, with a temperature"]), *operands, fused={"log_probs": 1}, dynamic=True)


def test_an_index_out_of_range_is_still_an_error():
    compiled = torch.compile(after_the_head(by_gather), backend="opweld", options=ALWAYS)
    with pytest.raises(RuntimeError, match="an index of gather is out of range"):
        compiled(torch.randn(2, 7, 16), torch.randn(50, 16), torch.full((2, 7), -100))


def with_logits(x, weight, index):
    logits = F.linear(x, weight)
    return F.cross_entropy(logits.float().view(-1, 50), index.flatten()), logits


@pytest.mark.newest
@pytest.mark.parametrize("dynamic", [False, True])
def test_returned_logits_get_a_gradient_only_if_they_are_used(dynamic, operands):
    compiled, leaves = (
        torch.compile(with_logits, backend="opweld", options=ALWAYS, dynamic=dynamic),
        [each for each in operands if each.requires_grad],
    )
    for total in (
        lambda loss, logits: loss,
        lambda loss, logits: loss + logits.sin().sum(),
        lambda _, logits: logits.sum(),
    ):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            found = torch.autograd.grad(total(*compiled(*operands)), leaves)
        torch.testing.assert_close(
            found, torch.autograd.grad(total(*with_logits(*operands)), leaves), atol=1e-4, rtol=1e-4
        )
        zeroed = [event.input_shapes[0] for event in profile.events() if event.name == "aten::zero_"]
        assert [2, 7, 50] not in zeroed
    check(with_logits, *operands, fused={"cross_entropy": 1})
