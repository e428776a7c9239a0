"""When one rank is wrong or gone, every rank gets an error."""

import os
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from opweld.distributed import combine, dispatch, fused_moe
from opweld.distributed.agreement import once_agreed
from tests.distributed.layer import assert_equals_one_process, whole_layer
from tests.distributed.ranks import Ranks, without_cpp

pytestmark = pytest.mark.no_device


def changed(layer, names, change):
    return layer | {name: change(layer[name]) for name in names.split()}


def narrower(layer):
    return changed(changed(layer, "x w13 b2", lambda t: t[..., :8]), "w2", lambda t: t[:, :8])


def thinner(layer):
    return changed(changed(layer, "w13 b13", lambda t: t[:, :8]), "w2", lambda t: t[..., :4])


# How the last rank differs, by what every rank is then told.
DISAGREEMENTS = {
    "the hidden size: rank 0 has 16, and rank 3 has 8": narrower,
    "the experts' width: rank 0 has 8, and rank 3 has 4": thinner,
    "the number of experts in all: rank 0 has 8, and rank 3 has 4": lambda layer: changed(
        layer, "w13 w2 b13 b2", lambda t: t[:1]
    ),
    "the number of experts for each token: rank 0 has 3, and rank 3 has 2": lambda layer: changed(
        layer, "topk_ids topk_weights", lambda t: t[:, :2]
    ),
    "the tokens' dtype: rank 0 has torch.float32, and rank 3 has torch.bfloat16": lambda layer: changed(
        layer, "x w13 w2", torch.Tensor.bfloat16
    ),
    "what needs a gradient: rank 0 has nothing, and rank 3 has the tokens and the experts": lambda layer: changed(
        layer, "x b2", torch.Tensor.requires_grad_
    ),
    "and rank 3 has 7": lambda layer: layer | {"capacity": 7},
}


def disagree(group, capacity):
    is_odd = group.rank() == group.size() - 1
    for message, change in DISAGREEMENTS.items():
        layer = whole_layer(5, 2) | {"capacity": capacity}
        with pytest.raises(ValueError, match="distributed.fused_moe: the ranks disagree on .*" + re.escape(message)):
            fused_moe(**change(layer) if is_odd else layer, group=group)
    layer = whole_layer(5, 2)
    with pytest.raises(ValueError, match="topk_ids is of shape" if is_odd else "rank 3 refused its arguments"):
        fused_moe(**changed(layer, "x", lambda x: x[is_odd:]), group=group, capacity=capacity)
    assert_equals_one_process(fused_moe, group, (2, 3, 1, 2), capacity=capacity)


@pytest.mark.parametrize("capacity", [None, 5])
def test_every_rank_learns_what_they_disagree_on_and_can_go_on(ranks, capacity):
    ranks.run(4, disagree, capacity)


def disagree_on_results(group):
    layer = whole_layer(5, 2)
    with pytest.raises(ValueError, match="num_experts is 5, but must be a multiple of 2"):
        dispatch(layer["x"], layer["topk_weights"], layer["topk_ids"], 5, 5, group)
    sent = dispatch(layer["x"], layer["topk_weights"], layer["topk_ids"], 4, 5, group)
    with pytest.raises(ValueError, match="combine: the ranks disagree on the hidden size"):
        combine(sent.rows[..., group.rank() :], sent, group)
    with pytest.raises(ValueError, match="rows is of shape" if group.rank() else "rank 1 refused"):
        combine(sent.rows[group.rank() :], sent, group)


def test_dispatch_and_combine_check_too(ranks):
    ranks.run(2, disagree_on_results)


@without_cpp
def overflow(group, backend):
    function = torch.compile(fused_moe, backend=backend, fullgraph=True) if backend else fused_moe
    layer = whole_layer(4, 2)
    spread, crowded = torch.tensor([[0] * 3, [1] * 3, [2] * 3, [3] * 3]), torch.tensor([[0, 1, 1]] * 3 + [[2] * 3])
    expected = fused_moe(**layer | {"topk_ids": spread}, group=group)
    torch.testing.assert_close(function(**layer | {"topk_ids": spread}, group=group, capacity=2), expected)
    with pytest.raises(RuntimeError, match="rank 1 has 3 tokens for rank 0, but the capacity is 2"):
        function(**layer | {"topk_ids": crowded if group.rank() else spread}, group=group, capacity=2)


@pytest.mark.parametrize("backend", [None, "opweld"])
def test_one_token_past_the_capacity_fails_every_rank(ranks, backend):
    ranks.run(2, overflow, backend)


@pytest.mark.parametrize(
    ("column", "message"), [(None, None), (0, "the ranks disagree"), (7, "the ranks disagree"), (8, "the capacity")]
)
def test_the_assertions_that_a_gpu_makes_in_place_of_reading(column, message, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    headers, routes = torch.full((2, 12), 5), torch.randn(3)
    headers[:, 10:] = 9  # The capacity bounds the rows, and not their pairs.
    if message is None:
        assert torch.equal(once_agreed(routes, headers, "dispatch"), routes)
        return
    headers[1, column] += 1
    with pytest.raises(RuntimeError, match=message):
        once_agreed(routes, headers, "dispatch")


def without_an_answer(group, capacity):
    """Rank 1 waits elsewhere, so rank 0 can return only by timing out."""
    impatient = dist.new_group([0, 1])
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5), impatient)
    if group.rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            fused_moe(**whole_layer(5, 2), group=impatient, capacity=capacity)
    dist.barrier(group)


def with_a_dead_rank(group):
    dist.barrier(group)
    if group.rank() == 1:
        os._exit(1)
    with pytest.raises(RuntimeError, match=r"by peer|Broken pipe"):
        fused_moe(**whole_layer(5, 2), group=group)
    return "raised"


def test_a_silent_rank_ends_in_a_timeout_and_a_dead_one_in_an_error(tmp_path):
    doomed = Ranks(tmp_path)
    try:
        for capacity in (None, 5):
            doomed.run(2, without_an_answer, capacity)
        assert doomed.run(2, with_a_dead_rank, may_die=True) == ["raised", None]
    finally:
        doomed.stop()


def test_there_must_be_a_process_group():
    with pytest.raises(RuntimeError, match=r"call torch\.distributed\.init_process_group first"):
        fused_moe(**whole_layer(5, 2))


def outside_the_group(group):
    others = dist.new_group([1, 2])
    if group.rank() == 0:
        with pytest.raises(TypeError, match="must be None or a ProcessGroup that this rank is in"):
            fused_moe(**whole_layer(5, 2), group=others)


def test_a_rank_must_be_in_its_group(ranks):
    ranks.run(4, outside_the_group)
