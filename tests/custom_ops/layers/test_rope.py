"""Rotary embedding against transformers' own, and against complex multiplication."""

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import opweld

pytestmark = pytest.mark.newest


@pytest.mark.parametrize("tables", [2, 1], ids=["own positions", "shared positions"])
def test_rope_on_the_tail_of_wider_heads(tables, randn):
    q, k = (randn(2, 5, heads, 192, grad=False).transpose(1, 2) for heads in (4, 2))
    cos, sin = randn(2, tables, 5, 64, grad=False)
    expected = apply_rotary_pos_emb(q[..., 128:], k[..., 128:], cos, sin)
    torch.testing.assert_close(opweld.rope(q[..., 128:], k[..., 128:], cos, sin), expected)
    whole, absent = opweld.rope(q, None, cos, sin, start=128)
    assert absent is None and torch.equal(whole[..., :128], q[..., :128])
    torch.testing.assert_close(whole[..., 128:], expected[0])


def test_interleaved_rope_multiplies_complex_numbers(randn):
    q, angles = randn(1, 2, 5, 8, grad=False), randn(5, 4, grad=False)
    turned = torch.view_as_complex(q.unflatten(-1, (4, 2))) * torch.polar(torch.ones_like(angles), angles)
    rotated, _ = opweld.rope(q, None, angles.cos(), angles.sin(), "interleaved")
    torch.testing.assert_close(rotated, torch.view_as_real(turned).flatten(-2))
