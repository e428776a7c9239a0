"""Indexers, and attention to the keys that they choose."""

import pytest
import torch
import torch.nn.functional as F

from opweld.graph_passes import policy
from tests.graph_passes.harness import Recorder, assert_same_behaviour, cases, check

KIND = "sparse_attention"
BATCH, LENGTH, HEADS, SIZE, TOP = 2, 21, 32, 16, 4
HIDDEN = float("-inf")


def operands(device, queries=LENGTH, keys=LENGTH, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = ((BATCH, queries, HEADS, SIZE), (BATCH, keys, SIZE), (BATCH, queries, HEADS))
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def products(q, k):
    return q.float() @ k.transpose(-1, -2).float().unsqueeze(1)


def scores_of(q, k, w):
    return (w.float().unsqueeze(-2) @ F.relu(products(q, k) * 0.25)).squeeze(-2)


def causal(scores):
    queries, keys = scores.shape[1:]
    positions = torch.arange(keys, device=scores.device)
    return positions <= torch.arange(queries, device=scores.device)[:, None] + (keys - queries)


def marked(indices, keys):
    return indices.new_zeros((*indices.shape[:2], keys), dtype=torch.bool).scatter(-1, indices, True)


SPELLINGS = {
    "matmul": scores_of,
    "unweighted": lambda q, k, w: products(q, k).relu().sum(dim=-2) / 4,
    "einsum": lambda q, k, w: (torch.einsum("bshd,btd->bsht", q.float(), k.float()).relu_() * w.unsqueeze(-1)).sum(2),
}


@pytest.mark.parametrize("score", **cases(SPELLINGS))
def test_a_top_k_that_is_returned_keeps_its_order(score, device):
    inputs = operands(device, dtype=torch.bfloat16)
    recorder = check(lambda *xs: tuple(score(*xs).topk(TOP)), *inputs, fused={KIND: 1}, functionalize=False)
    assert recorder.argument("indexer_topk", "query").dtype == torch.bfloat16


def in_runs(scores, extra):
    keys, starts = torch.arange(scores.shape[-1], device=scores.device), extra[:, :5, None].long() * 2
    return scores.masked_fill((keys < starts) | (starts + 9 <= keys), HIDDEN)


# Each with those of `starts`, `ends` and `mask` that the op gets.
MASKS = {
    "causal": (lambda scores, extra: scores.masked_fill(~causal(scores)[None], HIDDEN), {"ends"}),
    "padded": (lambda scores, extra: torch.where(causal(scores) & extra[:, None], scores, HIDDEN), {"ends", "mask"}),
    "runs": (in_runs, {"starts", "ends"}),
    "additive": (lambda scores, extra: scores + extra[:, None] * 2.0, {"mask"}),
}


@pytest.mark.parametrize(("hide", "given"), **cases(MASKS))
def test_masks_become_runs_of_keys_where_they_can(hide, given, device):
    def program(q, k, w, extra):
        scores = hide(scores_of(q, k, w), extra)
        return marked(scores.topk(min(TOP, scores.shape[-1])).indices, scores.shape[-1])

    extra = torch.arange(2 * LENGTH, device=device).view(2, -1) % 5 > 0
    recorder = check(program, *operands(device, queries=5), extra, fused={KIND: 1}, functionalize=False)
    assert {name for name in ("starts", "ends", "mask") if recorder.argument("indexer_topk", name) is not None} == given
    assert not [node for node in recorder.graphs[0].graph.nodes if node.target is torch.sort]


USES = {
    "the first": lambda top: marked(top.indices[..., :1], LENGTH),
    "numbered": lambda top: marked((top.indices + torch.arange(TOP, device=top.indices.device)) % LENGTH, LENGTH),
    "as places": lambda top: top.values.new_zeros(BATCH, LENGTH, LENGTH).scatter(-1, top.indices, top.values.flip(-1)),
    "along the queries": lambda top: marked(top.indices, TOP + LENGTH).scatter(1, top.indices, True),
}


@pytest.mark.parametrize("use", **cases(USES))
def test_uses_that_see_the_order(use, device):
    check(lambda *xs: use(scores_of(*xs).topk(TOP)), *operands(device), fused={KIND: 1}, functionalize=False)


NEAR_MISSES = {
    "no relu": lambda q, k, w: (w.unsqueeze(-2) @ products(q, k)).squeeze(-2).topk(TOP),
    "a negative scale": lambda q, k, w: (products(q, k) * -1).relu().sum(2).topk(TOP),
    "the smallest": lambda q, k, w: scores_of(q, k, w).topk(TOP, largest=False),
    "over the queries": lambda q, k, w: scores_of(q, k, w).topk(TOP, dim=1),
    "a finite fill": lambda q, k, w: scores_of(q, k, w).masked_fill(w[..., :LENGTH] > 1, 0.0).topk(1).values,
    "weights by key": lambda q, k, w: (products(q, k).relu() * w[:, :, None, :LENGTH]).sum(2).topk(TOP),
}


@pytest.mark.parametrize("program", **cases(NEAR_MISSES))
def test_near_misses(program, device):
    check(program, *operands(device), fused={}, functionalize=False)


def test_scores_that_are_trained_or_kept_stay(device):
    q, k, w = operands(device)
    check(lambda *xs: (s := scores_of(*xs), s.topk(TOP).indices), q, k, w, fused={}, declined="used elsewhere")
    check(lambda *xs: scores_of(*xs).topk(TOP).values, q, k, w.requires_grad_(), fused={}, declined="need a gradient")


class Latent(torch.nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask, self.up = mask, torch.nn.Linear(24, 3 * 32, bias=False)

    def forward(self, q, latents, rotary, listed, padding):
        keys, values = self.up(latents).unflatten(2, (3, 32)).transpose(1, 2).split(16, -1)
        keys = torch.cat((keys, rotary.expand(-1, 3, -1, -1)), -1)
        return F.scaled_dot_product_attention(q, keys, values, self.mask(listed, padding)[:, None])


def latent_operands(device, length=LENGTH):
    torch.manual_seed(0)
    shapes = ((BATCH, 3, length, 24), (BATCH, length, 24), (BATCH, 1, length, 8))
    floats = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    listed = torch.randint(length, (BATCH, length, 9), device=device)  # with repeats
    return *floats, listed, torch.rand(BATCH, length, device=device) > 0.3


def listed_and_causal(listed, padding):
    marks = marked(listed, padding.shape[1])
    return marks & causal(marks) & padding[:, None]


def with_a_spare_column(listed, padding):
    marks = torch.zeros(*listed.shape[:2], LENGTH + 1, dtype=torch.bool, device=listed.device)
    marks.scatter_(-1, torch.where(listed > 2, listed, LENGTH), True)
    return marks[..., :LENGTH].contiguous()


@pytest.mark.parametrize("mask", [listed_and_causal, with_a_spare_column])
def test_listed_latents_are_gathered(mask, device):
    recorder = check(Latent(mask).to(device), *latent_operands(device), fused={KIND: 1})
    assert len(recorder.calls("sparse_mla")) == 1 and not recorder.calls("scatter") + recorder.calls("scatter_")


def test_listed_keys_of_grouped_heads_are_gathered(device):
    def program(q, k, v, listed, padding):
        k, v = (x.repeat_interleave(3, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, listed_and_causal(listed, padding)[:, None])

    lists, shapes = latent_operands(device)[3:], ((6, LENGTH, 24), (2, LENGTH, 24), (2, LENGTH, 16))
    floats = [torch.randn(BATCH, *shape, device=device, requires_grad=True) for shape in shapes]
    recorder = check(program, *floats, *lists, fused={KIND: 1})
    assert recorder.argument("sparse_mla", "q_rope").shape == (2 * BATCH, LENGTH, 3, 24)


def with_the_first_key(marks):
    marks[..., 0] = True
    return marks


OTHER_MASKS = {
    "a copy that is changed": lambda listed, padding: with_the_first_key(marked(listed, LENGTH).clone()).clone(),
    "not blank before": lambda listed, padding: with_the_first_key(padding.new_zeros(BATCH, LENGTH, LENGTH)).scatter(
        -1, listed, True
    ),
    "all but the list": lambda listed, padding: ~marked(listed, LENGTH),
    "the list or more": lambda listed, padding: marked(listed, LENGTH) | padding[:, None],
    "transposed": lambda listed, padding: marked(listed, LENGTH).mT,
    "marked twice": lambda listed, padding: marked(listed, LENGTH).scatter_(-1, listed // 2, True),
}


@pytest.mark.parametrize("mask", **cases(OTHER_MASKS))
def test_other_masks_stay_masks(mask, device):
    check(Latent(mask).to(device), *latent_operands(device), fused={"attention": 1}, functionalize=False)


def test_a_graph_for_short_prompts_does_not_serve_long_ones(device, monkeypatch):
    monkeypatch.setattr(policy, "latents_worth_gathering", lambda **sizes: 40)
    model, recorder = Latent(listed_and_causal).to(device), Recorder(functionalize=False)
    compiled, graphs = torch.compile(model, backend=recorder, fullgraph=True, dynamic=True), []
    for length in (21, 30, 50, 70):
        with torch.no_grad():
            assert_same_behaviour(compiled, model, latent_operands(device, length))
        graphs.append(len(recorder.graphs))
    assert graphs == [1, 1, 2, 2]
