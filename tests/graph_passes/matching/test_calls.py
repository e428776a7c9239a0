import gc
import operator
import weakref

import pytest
import torch
import torch.nn.functional as F

from opweld.graph_passes.matching.calls import parse

pytestmark = [pytest.mark.newest, pytest.mark.no_device]


def node(target, *args, **kwargs):
    return torch.fx.Graph().create_node(
        "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
    )


@pytest.mark.parametrize(
    "target",
    [
        operator.mul,
        operator.imul,
        "mul",
        "mul_",
        "__mul__",
        torch.multiply,
        torch.Tensor.mul,
        torch.ops.aten.mul_.Tensor,
    ],
)
def test_spellings_parse_alike(target):
    call = parse(node(target, "a", "b"))
    assert (call.name, call.arguments) == ("mul", {"input": "a", "other": "b"})


def test_keywords_and_defaults():
    positional, keywords = node("mean", "x", -1, True), node(torch.mean, input="x", keepdims=True, axis=-1)
    assert parse(positional).arguments == parse(keywords).arguments
    assert parse(node(F.gelu, "x"))["approximate"] == "none"
    assert parse(node(torch.add, "a", "b", alpha=1)).name == "add"


def softmax(x, dim):
    return x


@pytest.mark.parametrize(
    "call",
    [
        node(torch.add, "a", "b", alpha=2),
        node(torch.add, "a", 2, "b"),
        node(torch.div, "a", "b", rounding_mode="floor"),
        node(torch.mul, "a", "b", out="c"),
        node("__rsub__", "a", "b"),
        node(softmax, "x", -1),
    ],
    ids=str,
)
def test_a_call_that_means_something_else_does_not_parse(call):
    assert parse(call) is None


def test_a_function_that_has_been_read_is_not_kept_alive():
    def softmax(x, dim):
        return x

    assert parse(node(softmax, "x", -1)) is None
    reference = weakref.ref(softmax)
    del softmax
    gc.collect()
    assert reference() is None
