"""Only a weight that no running kernel can be writing is loaded early."""

import pytest
import torch
import torch.nn.functional as F

import opweld
from tests.graph_passes.harness import cases, check


def overwritten(x, a, b):
    y = F.linear(x, a)
    b[0] = y[0]
    return F.linear(y, b)


def sized_by_a_layer(x, a, b):
    y = F.linear(x, a)
    return y, F.linear(x.tanh().view_as(y), b)


# Each program, and which of its layers have the promise.
PROGRAMS = {
    "a chain": (lambda x, a, b: F.linear(F.linear(x, a).tanh(), b), [False, True]),
    "a view of an input": (lambda x, a, b: F.linear(F.linear(x, a), b[:8]), [False, True]),
    "no earlier layer leads to it": (lambda x, a, b: F.linear(x, a) * F.linear(x.tanh(), b).tanh(), [False, False]),
    "only a layer's size leads to it": (sized_by_a_layer, [False, False]),
    "only its dtype does": (lambda x, a, b: (y := F.linear(x, a), F.linear(x.tanh().type_as(y), b)), [False, False]),
    "the graph makes the weight": (lambda x, a, b: F.linear(F.linear(x, a), b * 2), [False, False]),
    "the graph writes to the weight": (overwritten, [False, False]),
}


@pytest.mark.parametrize("case", **cases(PROGRAMS))
def test_the_promise_is_made_where_it_holds(case, randn):
    program, expected = case
    operands = randn(1, 32, grad=False), randn(32, 32, grad=False), randn(32, 32, grad=False)
    calls = check(program, *operands, fused={"linear": 2}).calls("fused_linear")
    assert [call.kwargs.get("constant_weights", False) for call in calls] == expected


@pytest.mark.gpu
def test_a_weight_that_a_kernel_wrote_just_before_the_graph_is_the_new_one(randn):
    """All in one CUDA graph, where each kernel starts as early as it may."""
    x, a, rows, other = (randn(size, 1024, dtype=torch.bfloat16, grad=False) / 32 for size in (1, 1024, 1024, 1024))
    compiled = torch.compile(lambda x, a, b: F.linear(F.linear(x, a), b), backend="opweld")

    def step():
        return compiled(x, a, opweld.fused_linear(rows, other))

    graph = torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        out = step()
    for _ in range(20):
        rows.normal_()
        graph.replay()
        torch.testing.assert_close(out, F.linear(F.linear(x, a), F.linear(rows, other)), rtol=0.02, atol=2e-3)
