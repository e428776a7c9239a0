"""`distributed.fused_moe` on real processes, against one process that holds every token and expert."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import opweld
from opweld.distributed import collective_internals, fused_moe
from opweld.testing.accuracy import assert_accurate, poisoned_allocations
from tests.distributed.layer import HIDDEN, alone, assert_equals_one_process, share_of, whole_layer, with_gradients
from tests.distributed.ranks import run_kernels, without_cpp

pytestmark = pytest.mark.no_device

GPT_OSS = {"alpha": 1.702, "limit": 1.5, "up_offset": 1.0, "interleaved": True}


def compare(group, lengths, ids, options):
    assert_equals_one_process(fused_moe, group, lengths, ids, **options)


@pytest.mark.parametrize("capacity", [None, 9])
@pytest.mark.parametrize(
    ("lengths", "ids", "options"),
    [
        pytest.param((5, 9), None, {}, id="two"),
        pytest.param((9, 0, 1, 4), None, GPT_OSS, id="ragged"),
        pytest.param((0, 0, 0, 0), None, {}, id="no tokens"),
        pytest.param((9, 3, 0, 9), (2, 4), {}, id="all for one rank"),
    ],
)
def test_results_and_gradients_equal_one_process(ranks, lengths, ids, options, capacity):
    ranks.run(len(lengths), compare, lengths, ids, options | {"capacity": capacity})


def compare_kernels(group, capacity):
    """Padding holds NaN, which must reach no result."""
    lengths, rank = (3, 2), group.rank()
    layer, cotangent = whole_layer(5, 4, torch.bfloat16), torch.randn(5, HIDDEN).bfloat16()
    wide = {name: value.double() if value.is_floating_point() else value for name, value in layer.items()}
    eager, exact = (share_of(with_gradients(alone, each, cotangent), lengths, rank) for each in (layer, wide))
    run_kernels()
    with poisoned_allocations():
        own = share_of(layer, lengths, rank), cotangent.split(lengths)[rank]
        ours = with_gradients(fused_moe, *own, group=group, capacity=capacity)
    for name in ours:
        assert_accurate(name, ours[name], eager[name], exact[name])


@pytest.mark.parametrize("capacity", [None, 4])
def test_the_kernels_meet_the_accuracy_contract_across_ranks(ranks, capacity):
    ranks.run(2, compare_kernels, capacity)


def in_pairs(group):
    pair, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    assert_equals_one_process(fused_moe, pair, (4, 6), seed=group.rank() % 2)


def test_ranks_are_counted_within_the_group(ranks):
    ranks.run(4, in_pairs)


def quantized(group):
    x, w13, w2 = torch.randn(6, 128), torch.randn(4, 256, 128) / 8, torch.randn(4, 128, 128) / 8
    weights, ids = torch.rand(6, 4).topk(2)

    def packed(experts):
        return [opweld.QuantizedWeight.quantize(weight[experts], "int8") for weight in (w13, w2)]

    tokens, experts = slice(3 * group.rank(), 3 * group.rank() + 3), slice(2 * group.rank(), 2 * group.rank() + 2)
    actual = fused_moe(x[tokens], *packed(experts), weights[tokens], ids[tokens], group=group)
    torch.testing.assert_close(actual, opweld.fused_moe(x, *packed(slice(None)), weights, ids)[tokens])


def test_experts_may_be_quantized(ranks):
    ranks.run(2, quantized)


@without_cpp
def compiled_whole(group, backend, all_lengths):
    def in_default_group(group, **arguments):
        return fused_moe(**arguments)

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(in_default_group, backend=counter, fullgraph=True)
    for seed, lengths in enumerate(all_lengths):
        assert_equals_one_process(compiled, group, lengths, seed=seed, capacity=8)
    return counter.frame_count


def test_a_capacity_gives_one_graph_for_any_routing(ranks):
    """The ranks compile different graphs, whose collectives must still pair up."""
    assert ranks.run(2, compiled_whole, "opweld", [(7, 0)] * 3) == [1, 1]


def test_a_capacity_gives_one_dynamic_graph_for_any_number_of_tokens(ranks):
    assert ranks.run(2, compiled_whole, "aot_eager", [(7, 5), (6, 5), (4, 5), (8, 5)]) == [2, 1]


def compiled_ragged(group):
    def layer(x, **rest):
        return fused_moe(x * 1, **rest) * 1

    assert_equals_one_process(torch.compile(layer, backend="eager"), group, (3, 5))
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="unless it is given a capacity"):
        assert_equals_one_process(torch.compile(layer, backend="eager", fullgraph=True), group, (3, 5))


def test_without_a_capacity_the_graph_breaks_and_says_why(ranks):
    ranks.run(2, compiled_ragged)


def without_values(group):
    layer = {name: value.to("meta") for name, value in whole_layer(5, 2).items()}
    return with_gradients(fused_moe, layer, layer["x"], group=group, capacity=5)["w13"].shape


def test_a_capacity_leaves_the_host_nothing_to_read(ranks):
    """Meta tensors have no values, so reading one would raise."""
    assert ranks.run(2, without_values) == [(2, 16, 16)] * 2


class RowsSent(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops._c10d_functional.all_to_all_single.default:
            self.bytes += args[0].nbytes
        return func(*args, **kwargs or {})


def bytes_sent(group):
    layer = whole_layer(5, 2, torch.bfloat16) | {"topk_ids": torch.tensor([[0, 1, 3]] * 5)}
    with RowsSent() as sent:
        fused_moe(**layer, group=group)
    return sent.bytes


def test_a_token_crosses_to_a_rank_once(ranks):
    """The figure that the docs give: for each rank that it chose, 2H bytes each way, and a route of 2k + 1 floats."""
    assert ranks.run(2, bytes_sent) == [5 * 2 * (2 * 2 * HIDDEN + 4 * 7)] * 2


def rows_kept(group):
    """Of the projection, which alone has that width, beside the pairs of all ranks that chose this one's experts."""
    layer, kept = whole_layer(40, 8), []
    own = share_of(layer, (4, 16, 0, 20), group.rank())
    wider = {"w13": own["w13"].repeat(1, 3, 1), "w2": own["w2"].repeat(1, 1, 3).requires_grad_(), "b13": None}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        fused_moe(**own | wider, group=group)
    return [shape[0] for shape in kept if shape[1:] == (48,)], int((layer["topk_ids"] // 2 == group.rank()).sum())


def test_backward_keeps_a_row_only_for_a_choice_of_this_ranks_experts(ranks):
    found = ranks.run(4, rows_kept)
    assert [rows for rows, _ in found] == [[pairs] for _, pairs in found]


def compare_over_public_collectives(group):
    def compiled(*args, **kwargs):
        return torch.compile(fused_moe, backend="aot_eager")(*args, **kwargs)

    with (
        mock.patch.object(collective_internals, "_FUNCTIONAL", False),
        mock.patch.object(collective_internals, "_collectives", None),
    ):
        for function, capacity in ((fused_moe, None), (compiled, 9)):
            assert_equals_one_process(function, group, (5, 9), None, capacity=capacity)


def test_a_release_without_the_functional_collectives_gives_the_same(ranks):
    ranks.run(2, compare_over_public_collectives)
