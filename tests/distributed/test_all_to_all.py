"""`dispatch` and `combine` around a stand-in expert, which multiplies by 1 + its rank."""

import pytest
import torch

from opweld.distributed import combine, dispatch
from opweld.testing.accuracy import poisoned_allocations
from tests.distributed.layer import with_gradients
from tests.distributed.ranks import run_kernels

pytestmark = pytest.mark.no_device

LOCAL, TOP_K, HIDDEN, CAPACITY = 3, 4, 24, 6


def routed(rank, tokens, experts, dtype=torch.float32, distinct=True):
    torch.manual_seed(rank)
    ids = torch.rand(tokens, experts).topk(TOP_K).indices if distinct else torch.randint(experts, (tokens, TOP_K))
    return {
        "x": torch.randn(tokens, HIDDEN).to(dtype),
        "topk_weights": torch.rand(tokens, TOP_K),
        "topk_ids": ids.int(),
    }


def round_trip(x, topk_weights, topk_ids, group):
    sent = dispatch(x, topk_weights, topk_ids, LOCAL * group.size(), CAPACITY, group)
    return combine(sent.rows * (1 + sent.metadata[..., :1] // LOCAL), sent, group)


def closed_form(x, topk_weights, topk_ids):
    return (x * (topk_weights * (1 + topk_ids // LOCAL)).sum(1, keepdim=True)).to(x.dtype)


def compare(group, lengths, distinct, backend):
    own = routed(group.rank(), lengths[group.rank()], LOCAL * group.size(), distinct=distinct)
    function = torch.compile(round_trip, backend=backend, fullgraph=True) if backend else round_trip
    cotangent = torch.randn_like(own["x"])
    actual = with_gradients(function, own, cotangent, group=group)
    torch.testing.assert_close(actual, with_gradients(closed_form, own, cotangent), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("lengths", "distinct", "backend"), [((6, 1, 0, 5), True, None), ((6, 6), False, None), ((4, 6), True, "aot_eager")]
)
def test_results_and_gradients_equal_the_closed_form(ranks, lengths, distinct, backend):
    ranks.run(len(lengths), compare, lengths, distinct, backend)


def in_float16(group):
    own = routed(group.rank(), 3 + group.rank(), LOCAL * group.size(), torch.float16)
    run_kernels()
    with torch.inference_mode(), poisoned_allocations():
        torch.testing.assert_close(round_trip(**own, group=group), closed_form(**own), rtol=1e-2, atol=5e-3)


def test_the_kernels_are_within_the_contests_tolerance(ranks):
    ranks.run(2, in_float16)


def check_layout(group, lengths):
    experts = LOCAL * group.size()
    everyone = [routed(rank, tokens, experts) for rank, tokens in enumerate(lengths)]
    sent = dispatch(**everyone[group.rank()], num_experts=experts, capacity=CAPACITY, group=group)
    assert sent.rows.shape == (LOCAL, group.size() * CAPACITY, HIDDEN)
    assert sent.counts.dtype == sent.metadata.dtype == torch.int32
    for local, (count, rows, metadata) in enumerate(zip(*sent[:3], strict=True)):
        expert = LOCAL * group.rank() + local
        expected = [
            [expert, source, token, choice, 0]
            for source, theirs in enumerate(everyone)
            for token, choice in (theirs["topk_ids"] == expert).nonzero().tolist()
        ]
        assert metadata[:count].tolist() == expected
        assert rows[:count].tolist() == [everyone[source]["x"][token].tolist() for _, source, token, _, _ in expected]
        assert not rows[count:].any()


def test_an_experts_rows_are_ordered_by_rank_and_then_by_token(ranks):
    ranks.run(4, check_layout, (6, 0, 3, 5))
