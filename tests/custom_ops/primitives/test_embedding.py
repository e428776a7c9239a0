"""The embedding against torch's own."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opweld
from tests.custom_ops.comparing import assert_same


@pytest.mark.parametrize("options", [{}, {"padding_idx": -2, "scale_grad_by_freq": True}], ids=["plain", "options"])
def test_embedding_with_segments_of_every_length(options, randn, device):
    uses = torch.tensor([64, 0, 1, 200, 55, 129, 3, 70, 2])
    indices = torch.repeat_interleave(uses)[torch.randperm(524)].view(4, 131).to(device)
    assert_same(partial(opweld.embedding, **options), partial(F.embedding, **options), indices, randn(9, 24))


def test_an_index_out_of_range_gives_zeros_and_no_gradient(randn, device):
    indices = torch.tensor([-1, 2, 4, 2**32 + 1, -(2**62), 0] * 70, device=device)
    inside = ((indices >= 0) & (indices < 4))[:, None]
    assert_same(opweld.embedding, lambda i, table: F.embedding(i.clamp(0, 3), table) * inside, indices, randn(4, 8))


def test_max_norm_shrinks_the_named_rows_in_place(randn, device):
    ours, indices = randn(6, 16), torch.tensor([4, 1, 1, 2], device=device)
    ours.detach()[2] *= 0.01
    torchs = ours.detach().clone()
    looked_up = opweld.embedding(F.pad(indices, (0, 1), value=99), ours, max_norm=1.5, norm_type=1)
    assert_close(looked_up[:-1], F.embedding(indices, torchs, max_norm=1.5, norm_type=1))
    assert_close(ours, torchs)
