"""What all the primitives share: tracing, replay, refusals and second derivatives."""

import re

import pytest
import torch
from torch import ones

import opweld
from opweld.custom_ops.primitives.elementwise import ops as elementwise_ops
from opweld.custom_ops.primitives.reduction import ops as reduction_ops
from opweld.custom_ops.primitives.softmax import ops as softmax_ops
from tests.custom_ops.comparing import assert_equal
from tests.custom_ops.primitives.test_nms import scattered_boxes
from tests.custom_ops.runtime.test_replay import launcher_calls


def test_the_functions_trace_with_dynamic_shapes(randn, device):
    def model(ids, table, boxes, scores):
        x = opweld.gelu(opweld.add(opweld.embedding(ids, table), 0.5), "tanh")
        x = opweld.sum(opweld.softmax(opweld.transpose(opweld.sigmoid(x)), 0), 1)
        return opweld.dot(opweld.relu(x), opweld.swish(x)), opweld.nms(boxes[scores > 9], scores[scores > 9], 0.5)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for count, stance in ((20, "default"), (33, "fail_on_recompile")):
        arguments = torch.randint(5, (count,), device=device), randn(5, 8), *scattered_boxes(count, device)
        with torch.compiler.set_stance(stance):
            assert_equal(compiled(*arguments), model(*arguments))


def test_plain_calls_are_replayed(randn):
    shapes = {elementwise_ops.add: [(3, 8), (8,)], elementwise_ops.transpose: [(3, 8)]}
    shapes |= {reduction_ops.sum: [(9000,)], reduction_ops.dot: [(8,), (8,)], softmax_ops.softmax: [(3, 8)]}
    for op, operands in shapes.items():
        assert launcher_calls(op, [[randn(*shape) for shape in operands] for _ in range(3)]) == 2, op.name


X, IDS = ones(3, 4), ones(2, dtype=torch.int64)


REFUSALS = {
    "add: other is of shape [3], but must be broadcastable with [3, 4]": lambda: opweld.add(X, ones(3)),
    "add: alpha is 0.5, but must be a whole number": lambda: opweld.add(IDS, IDS, alpha=0.5),
    "add: other is torch.complex64": lambda: opweld.add(X, X.cfloat()),
    "gelu: approximate is 'fast'": lambda: opweld.gelu(X, "fast"),
    "activation: input is torch.int64": lambda: opweld.silu(IDS),
    "transpose: dim1 is 2, but must be from -2 to 1": lambda: opweld.transpose(X, 0, 2),
    "sum: dim is [1, -1], but must be a list of distinct": lambda: opweld.sum(X, (1, -1)),
    "sum: dtype is torch.int32": lambda: opweld.sum(X, dtype=torch.int32),
    "dot: tensor is of shape [3], but must be of shape [4]": lambda: opweld.dot(X[0], X[:, 0]),
    "dot: tensor is torch.float16": lambda: opweld.dot(X[0], X[0].half()),
    "softmax: input is torch.int64": lambda: opweld.softmax(IDS, 0),
    "embedding: input is torch.float32": lambda: opweld.embedding(X, X, max_norm=0.1),
    "embedding: padding_idx is 3, but must be from -3 to 2": lambda: opweld.embedding(IDS, X, 3),
    "embedding: sparse is True": lambda: opweld.embedding(IDS, X, sparse=True),
    "nms: scores is of shape [4], but must be of shape [3]": lambda: opweld.nms(X, ones(4), 0.5),
    "nms: max_output is -1": lambda: opweld.nms_padded(X, ones(3), 0.5, -1),
    "nms: the number of boxes is 600000": lambda: opweld.nms(X[0].expand(600_000, 4), ones(600_000), 0.5),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(TypeError if " is torch." in message else ValueError, match=re.escape(message)):
        REFUSALS[message]()
    assert X.eq(1).all()


def lookup(**settings):
    return lambda table: opweld.embedding(torch.tensor([[0, 2, 2], [1, 7, 2]], device=table.device), table, **settings)


TWICE_DIFFERENTIABLE = {
    **{name: getattr(opweld, name) for name in ("relu", "gelu", "silu", "sigmoid", "softmax")},
    "gelu_tanh": lambda x: opweld.gelu(x, "tanh"),
    "softmax of columns": lambda x: opweld.softmax(x, 0),
    "embedding": lookup(),
    "padded embedding by frequency": lookup(padding_idx=-2, scale_grad_by_freq=True),
    "activated product": lambda x: opweld.matmul(x, x.T, x[:, 0], "gelu"),
    "sum": lambda x: opweld.sum(x, 1),
    "dot": lambda x: opweld.dot(x[0], x[1]),
}


@pytest.mark.parametrize("name", TWICE_DIFFERENTIABLE)
def test_second_derivatives(name, randn):
    """Finite differences check the formulas in float64, and those the kernels."""
    function, x = TWICE_DIFFERENTIABLE[name], randn(3, 5, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(function, x)

    def gradient_of_a_penalty(x):
        (slopes,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slopes.square().sum(), x)[0]

    torch.testing.assert_close(
        gradient_of_a_penalty(x.float()).double(), gradient_of_a_penalty(x), rtol=1e-4, atol=1e-4
    )
