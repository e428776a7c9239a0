"""A layer of experts that every rank can make whole, to compare its share with one process's result."""

import torch

from opweld.custom_ops.moe.experts import reference
from tests.graph_passes.harness import assert_close

HIDDEN, WIDTH, TOP_K, LOCAL_EXPERTS = 16, 8, 3, 2
PER_TOKEN, PER_EXPERT = ("x", "topk_weights", "topk_ids"), ("w13", "w2", "b13", "b2")


def whole_layer(tokens, experts, dtype=torch.float32, ids=None, seed=0):
    """Ids repeat within a token, and some name no expert."""
    torch.manual_seed(seed)
    shapes = {"x": (tokens, HIDDEN), "w13": (experts, 2 * WIDTH, HIDDEN), "w2": (experts, HIDDEN, WIDTH)}
    shapes |= {"topk_weights": (tokens, TOP_K), "b13": (experts, 2 * WIDTH), "b2": (experts, HIDDEN)}
    floats = {name: (torch.randn(shape) / 2).to(dtype) for name, shape in shapes.items()}
    return floats | {"topk_ids": torch.randint(*ids or (-1, experts + 1), (tokens, TOP_K))}


def share_of(tensors, lengths, rank):
    return {
        name: (tensor.chunk(len(lengths)) if name in PER_EXPERT else tensor.split(lengths))[rank]
        for name, tensor in tensors.items()
    }


def with_gradients(function, arguments, cotangent, **options):
    leaves = {name: value.clone().requires_grad_() for name, value in arguments.items() if value.is_floating_point()}
    out = function(**arguments | leaves, **options)
    gradients = torch.autograd.grad(out, list(leaves.values()), cotangent.to(out))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def alone(**arguments):
    return reference.fused_moe_forward(**arguments)[0]


def assert_equals_one_process(function, group, lengths, ids=None, seed=0, device="cpu", **options):
    rank, layer = group.rank(), whole_layer(sum(lengths), LOCAL_EXPERTS * group.size(), ids=ids, seed=seed)
    cotangent = torch.randn(sum(lengths), HIDDEN)
    gating = {name: value for name, value in options.items() if name != "capacity"}
    expected = share_of(with_gradients(alone, layer, cotangent, **gating), lengths, rank)
    own = {name: tensor.to(device) for name, tensor in share_of(layer, lengths, rank).items()}
    actual = with_gradients(function, own, cotangent.split(lengths)[rank], group=group, **options)
    assert_close([actual[name].cpu() for name in expected], list(expected.values()))
