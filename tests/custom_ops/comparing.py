"""Comparing an op with torch's own function, in its results and gradients."""

from functools import partial

import torch
from torch.testing import assert_close

from opweld.testing.accuracy import poisoned_allocations

assert_equal = partial(assert_close, rtol=0, atol=0, equal_nan=True)


def with_gradients(function, *arguments):
    leaves = [argument.detach().requires_grad_(argument.is_floating_point()) for argument in arguments]
    out = function(*leaves)
    grad = torch.randint(-4, 5, out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out.detach(), *torch.autograd.grad(out, [leaf for leaf in leaves if leaf.requires_grad], grad)


def assert_same(ours, torchs, *arguments, **tolerance):
    with poisoned_allocations():
        actual = with_gradients(ours, *arguments)
    assert_close(actual, with_gradients(torchs, *arguments), equal_nan=True, **tolerance)
