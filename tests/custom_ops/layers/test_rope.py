"""Rotary embedding against transformers' own, and against complex multiplication."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.gemma4.modeling_gemma4 import apply_multidimensional_rope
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


@pytest.mark.parametrize("head_size", [16, 72])
def test_axial_rope_is_that_of_gemma_4s_tower(head_size, randn):
    q, weight, (cos, sin) = (
        randn(2, 5, 3, head_size),
        randn(head_size, grad=False),
        randn(2, 2, 5, head_size, grad=False),
    )
    places, cotangent = torch.empty(2, 5, 2), randn(2, 5, 3, head_size, grad=False)
    expected = apply_multidimensional_rope(q, cos, sin, places)
    actual = opweld.rope(q.transpose(1, 2), None, cos, sin, "axial")[0].transpose(1, 2)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, q, cotangent) for each in (actual, expected)))
    q = q.detach()
    expected = apply_multidimensional_rope(F.rms_norm(q, weight.shape, weight, 0.1), cos, sin, places)
    actual, _ = opweld.qk_norm_rope(q.transpose(1, 2), None, cos, sin, weight, None, 0.1, "axial")
    torch.testing.assert_close(actual.transpose(1, 2), expected)
    with pytest.raises(ValueError, match="a multiple of 4"):
        opweld.rope(q.transpose(1, 2), None, cos[..., :6], sin[..., :6], "axial", rotary_dim=6)


@pytest.mark.parametrize("across_heads", [False, True])
def test_qk_norm_rope_normalises_joins_and_rotates(across_heads, randn):
    def part(tokens, heads):
        x, weight = randn(2, tokens, heads, 16, grad=False), randn(heads * 16 if across_heads else 16, grad=False)
        normed = F.rms_norm(x.flatten(2) if across_heads else x, weight.shape, weight, 0.1).view_as(x)
        return x.transpose(1, 2), weight, normed.transpose(1, 2)

    inputs, weights, normed = zip(part(7, 3), part(7, 2), part(4, 3), part(4, 2), strict=True)
    cos, sin = randn(2, 2, 11, 16, grad=False)
    expected = apply_rotary_pos_emb(torch.cat(normed[2::-2], 2), torch.cat(normed[3::-2], 2), cos, sin)
    prefix = {
        "q_prefix": inputs[2],
        "k_prefix": inputs[3],
        "q_prefix_weight": weights[2],
        "k_prefix_weight": weights[3],
    }
    actual = opweld.qk_norm_rope(*inputs[:2], cos, sin, *weights[:2], 0.1, across_heads=across_heads, **prefix)
    torch.testing.assert_close(actual, expected)
