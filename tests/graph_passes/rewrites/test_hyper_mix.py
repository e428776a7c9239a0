"""The mixing of hyper-connections. All sizes are equal, so that a wrong axis would fit."""

import pytest
import torch

from opweld.graph_passes import policy
from tests.graph_passes.harness import cases, check

FUSED = {"hyper_connection": 1}

SPELLINGS = {
    "transformers": lambda x, y, post, comb: (
        post.to(x.dtype).unsqueeze(-1) * y.unsqueeze(-2) + torch.matmul(comb.to(x.dtype).transpose(-1, -2), x)
    ),
    "indexing and mT": lambda x, y, post, comb: comb.mT @ x + y[..., None, :] * post[..., None],
    "positive axes": lambda x, y, post, comb: post.unsqueeze(3) * y.unsqueeze(2) + comb.transpose(2, 3) @ x,
}
NEAR_MISSES = {
    "no transpose": lambda x, y, post, comb: post[..., None] * y[..., None, :] + comb @ x,
    "other axes": lambda x, y, post, comb: post[..., None] * y[..., None, :] + comb.transpose(1, 3) @ x,
    "a difference": lambda x, y, post, comb: post[..., None] * y[..., None, :] - comb.mT @ x,
    "a factor": lambda x, y, post, comb: torch.add(post[..., None] * y[..., None, :], comb.mT @ x, alpha=2),
    "gates by token": lambda x, y, post, comb: post[:, None] * y[..., None, :] + comb.mT @ x,
    "one matrix for all": lambda x, y, post, comb: post[..., None] * y[..., None, :] + comb[0, 0].mT @ x,
}


@pytest.fixture
def operands(randn):
    return lambda **settings: [randn(*(3,) * rank, **settings) for rank in (4, 3, 3, 4)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mix", **cases(SPELLINGS))
def test_spellings(mix, dtype, operands):
    check(mix, *operands(dtype=dtype, grad=False), fused=FUSED)


@pytest.mark.parametrize("mix", **cases(NEAR_MISSES))
def test_near_misses(mix, operands):
    check(mix, *operands(grad=False), fused={})


def test_training_is_declined(operands):
    check(SPELLINGS["transformers"], *operands(), fused={}, declined=policy.NEEDS_GRADIENT)
