import re

import pytest
import torch
from torch import inf, nan, ones

from opweld import accept_drafts
from opweld.custom_ops.sampling.speculation import reference
from tests.hf.speculative.distributions import SIGNIFICANCE, p_value

VOCABULARY = 600
LAST_UNIFORM = 1 - 2**-24


@pytest.fixture
def run(device, monkeypatch):
    """The kernels' tokens and count for one sequence, which must be the reference's too."""
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")

    def run(logits, drafts, uniforms=None, draft_logits=None):
        given = (logits, torch.tensor(drafts, dtype=torch.int64), uniforms and torch.tensor(uniforms), draft_logits)
        arguments = [None if value is None else value[None].to(device) for value in given]
        tokens, accepted = accept_drafts(*arguments)
        torch.testing.assert_close((tokens, accepted), reference.accept_drafts(*arguments))
        return tokens[0].tolist(), accepted.item()

    return run


def peaked(*rows, rest=-inf):
    """Logits that are 0 at each row's ids."""
    logits = torch.full((len(rows), VOCABULARY), rest)
    for row, ids in enumerate(rows):
        logits[row, ids] = 0
    return logits


def test_greedy_keeps_the_prefix_that_agrees_and_ties_go_to_the_lower_id(run):
    logits = peaked([5, 6], [300, 599], [7], [8])
    assert run(logits, [5, 300, 7]) == ([5, 300, 7, 8], 3)
    assert run(logits, [5, 599, 7]) == ([5, 300, 0, 0], 1)
    assert run(logits, [6, 300, 7]) == ([5, 0, 0, 0], 0)


@pytest.mark.parametrize("draft", [-1, VOCABULARY, 2**32 + 5, -(2**62)])
def test_a_draft_out_of_range_is_refused(draft, run):
    logits = peaked([5], [6])
    for rule in ((), ([0.0, 0.0],), ([0.0, 0.0], logits[:1])):
        assert run(logits, [draft], *rule) == ([5, 0], 0)


@pytest.mark.parametrize("rest", [nan, -inf])
def test_nan_and_minus_infinity_are_chosen_only_from_a_row_of_nothing_else(rest, run):
    logits = peaked([258, 400], rest=rest)
    assert run(logits, []) == run(logits, [], [0.0]) == ([258], 0)
    assert run(logits, [], [LAST_UNIFORM]) == run(logits, [], [1.0]) == run(logits, [], [nan]) == ([400], 0)
    assert run(peaked([], rest=rest), []) == ([0], 0)
    assert run(peaked([], rest=rest), [], [0.501]) == ([300], 0)
    assert run(logits.index_fill(1, torch.tensor(500), inf), [], [0.0]) == ([500], 0)


def test_a_refused_draft_gives_way_to_the_surplus(run):
    logits, draft_logits = peaked([1, 2, 300, 599], [9]), peaked([1, 2])
    assert run(logits, [1], [0.49, 0.0], draft_logits) == ([1, 9], 1)
    assert run(logits, [1], [0.51, 0.0], draft_logits) == ([300, 0], 0)
    assert run(logits, [1], [0.24, 0.0]) == ([1, 9], 1)
    assert run(logits, [1], [0.26, 0.0]) == ([2, 0], 0)


@pytest.mark.gpu
@pytest.mark.parametrize("samples", [False, True])
def test_a_real_vocabulary(samples):
    logits = (8 * torch.randn(16, 6, 248_320)).to("cuda", torch.bfloat16)
    draft_logits = logits[:, :5] + torch.randn_like(logits[:, :5])
    arguments = (logits, draft_logits.argmax(2), *((torch.rand(16, 6).cuda(), draft_logits) if samples else ()))
    torch.testing.assert_close(accept_drafts(*arguments), reference.accept_drafts(*arguments))


@pytest.mark.parametrize("rule", ["given", "one-hot", "wrong"])
def test_sampling_keeps_the_distribution(rule, device):
    """The wrong rule is told of a drafter other than the one that drew the drafts."""
    trials, vocabulary = 3000, 300
    logits = 2 * torch.randn(3, vocabulary)
    draft_logits = logits[:2] + torch.randn(2, vocabulary)
    drafts = draft_logits.softmax(1).multinomial(trials, replacement=True).T
    told = {"given": draft_logits, "one-hot": None, "wrong": draft_logits / 2}[rule]
    tokens, accepted = accept_drafts(
        logits.to(device).expand(trials, -1, -1),
        drafts.to(device),
        torch.rand(trials, 3).to(device),
        None if told is None else told.to(device).expand(trials, -1, -1),
    )
    assert accepted.unique().tolist() == [0, 1, 2]
    least = min(p_value(tokens[accepted >= row, row], logits[row].softmax(0)) for row in range(3))
    assert (least < SIGNIFICANCE) == (rule == "wrong")


LOGITS, DRAFTS = ones(2, 3, 8), ones(2, 2).long()
REFUSALS = {
    "drafts is of shape [2, 1], but must be of shape [2, 2]": (LOGITS, DRAFTS[:, :1]),
    "drafts is torch.float32": (LOGITS, DRAFTS.float()),
    "uniforms is torch.bfloat16": (LOGITS, DRAFTS, ones(2, 3).bfloat16()),
    "uniforms is None, but must be given with draft_logits": (LOGITS, DRAFTS, None, LOGITS[:, :2]),
    "draft_logits is of shape [2, 3, 8]": (LOGITS, DRAFTS, ones(2, 3), LOGITS),
    "the vocabulary is 0": (LOGITS[..., :0], DRAFTS),
    "rows is 17, but must be from 1 to 16": (ones(1, 17, 8), ones(1, 16).long()),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        accept_drafts(*REFUSALS[message])
