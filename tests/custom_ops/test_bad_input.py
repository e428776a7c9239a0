"""Each refusal names the op, the argument, what came and what is needed."""

import re

import pytest
import torch
from torch import ones

import opweld
from opweld import scaled_dot_product_attention as attention

X, Q, TABLE = ones(3, 8), ones(1, 4, 5, 8), ones(5, 8)
IDS, W13, W2 = torch.zeros(3, 2, dtype=torch.int64), ones(4, 12, 8), ones(4, 8, 6)
FILTER, BOUNDS = ones(12, 4), torch.tensor([0, 8])


def normed_rope(q_weight=None, **options):
    return opweld.qk_norm_rope(Q, Q, TABLE, TABLE, q_weight, None, 1e-6, **options)


REFUSALS = {
    "rms_norm: weight is of shape [7], but must be of shape [8]": lambda: opweld.rms_norm(X, ones(7), 1e-6),
    "rms_norm: x is torch.int64, but must be torch.float16 or": lambda: opweld.rms_norm(X.long(), None, 1e-6),
    "rms_norm: x is a scalar": lambda: opweld.rms_norm(ones(()), None, 1e-6),
    "rms_norm: eps is nan, but must be 0 or more": lambda: opweld.rms_norm(X, None, torch.nan),
    "rms_norm: weight is on meta, but must be on cpu": lambda: opweld.rms_norm(X, ones(8, device="meta"), 1e-6),
    "add_rms_norm: residual is of shape [8]": lambda: opweld.add_rms_norm(X, ones(8), None, 1e-6),
    "layer_norm: normalized_shape is [3], but must be the end of x's shape [3, 8]": lambda: opweld.layer_norm(X, 3),
    "gated_rms_norm: gate is of shape [5, 8]": lambda: opweld.gated_rms_norm(X, TABLE, None, 1e-6),
    "gated_rms_norm: activation is 'gelu'": lambda: opweld.gated_rms_norm(X, X, None, 1e-6, "gelu"),
    "scale is of shape [5, 8], but must be of a shape that ends in 8": lambda: opweld.modulated_norm(X, TABLE, X, 1e-6),
    "add_modulated_norm: gate is of shape [3, 1]": lambda: opweld.add_modulated_norm(X, X, ones(3, 1), X, X, 1e-6),
    "q_weight is of shape [8], but must be of shape [32]": lambda: normed_rope(ones(8), across_heads=True),
    "k_prefix is None, but must be given just when": lambda: normed_rope(q_prefix=Q),
    "q_prefix_weight is given, but must be None without q_prefix": lambda: normed_rope(q_prefix_weight=ones(8)),
    "cos is of shape [5, 8], but must be of shape [10, W]": lambda: normed_rope(q_prefix=Q, k_prefix=Q),
    "causal_conv1d: weight is of shape [12, 1, 4]": lambda: opweld.causal_conv1d(W13, FILTER[:, None]),
    "causal_conv1d: the number of taps is 9, but must be from 1 to 8": lambda: opweld.causal_conv1d(W13, ones(12, 9)),
    "causal_conv1d: activation is 'relu'": lambda: opweld.causal_conv1d(W13, FILTER, activation="relu"),
    "causal_conv1d: the batch size is 4, but must be 1": lambda: opweld.causal_conv1d(W13, FILTER, cu_seqlens=BOUNDS),
    "history is given, but must be None": lambda: opweld.causal_conv1d(W13[:1], FILTER, None, W13[:1], None, BOUNDS),
    "history's length is 2, but must be 3 or more": lambda: opweld.causal_conv1d_update(W13, ones(4, 12, 2), FILTER),
    "history is of shape [5, 12, 3]": lambda: opweld.causal_conv1d_update(W13, ones(5, 12, 3), FILTER),
    "gdn_gating_proj: A_log is of shape [8]": lambda: opweld.gdn_gating_proj(X, TABLE, TABLE, ones(8), ones(5)),
    "rope: layout is 'neox', but must be 'half' or": lambda: opweld.rope(Q, Q, TABLE, TABLE, "neox"),
    "rope: rotary_dim is 3, but must be even": lambda: opweld.rope(Q, Q, TABLE, TABLE, rotary_dim=3),
    "rope: cos is of shape [3, 8], but must be of shape [5, W]": lambda: opweld.rope(Q, Q, X, X),
    "gated_activation: up is torch.float16, but must be torch.float32": lambda: opweld.swiglu(X, X.half()),
    "gated_activation: alpha is 2.0, but must be 1 with 'gelu'": lambda: opweld.gated_activation(X, X, "gelu", 2.0),
    "geglu: approximate is 'fast'": lambda: opweld.geglu(X, X, "fast"),
    "q's head size is 1025, but must be from 1 to 1024": lambda: attention(*[ones(1, 1, 2, 1025)] * 3),
    "k's head count is 3, but must be a divisor of q's 4": lambda: attention(Q, Q[:, :3], Q[:, :3], enable_gqa=True),
    "key has 2 heads and query 4, which needs enable_gqa=True": lambda: attention(Q, Q[:, :2], Q[:, :2]),
    "mask is of shape [1, 1, 5, 8], but must be 4-D and broadcastable": lambda: attention(Q, Q, Q, TABLE),
    "mask is torch.int64": lambda: attention(Q, Q, Q, ones(5, 5).long()),
    "summary is of shape [3, 2]": lambda: attention(Q, Q, Q, ones(5, 5), mask_summary=IDS.int()),
    "dropout_p is 1.5, but must be from 0 to 1": lambda: attention(Q, Q, Q, dropout_p=1.5),
    "noise is None, but must be drawn": lambda: torch.ops.opweld.flash_attention(Q, Q, Q, dropout_p=0.1),
    "window is 0, but must be 1 or more": lambda: attention(Q, Q, Q, window=0),
    "sinks is of shape [3], but must be of shape [4]": lambda: attention(Q, Q, Q, sinks=ones(3)),
    "moe_route: top_k is 9, but must be from 1 to 8": lambda: opweld.moe_topk_softmax(X, 9),
    "moe_route: groups is 3, but must be a divisor of the 8 experts": lambda: opweld.moe_route(X, 2, groups=3),
    "moe_sort: num_experts is 5000, but must be from 1 to 4096": lambda: opweld.moe_sort(IDS, 5000),
    "group_gemm: sizes is torch.float32, but must be torch.int32 or": lambda: opweld.group_gemm(X, W13, ones(4)),
    "moe_combine: rows is of shape [3, 8], but must be of shape [6, width]": lambda: opweld.moe_combine(X, ones(3, 2)),
    "fused_moe: w13 is of shape [4, 8, 6], but must be of shape [4, 12, 8]": lambda: opweld.fused_moe(
        X, W2, W2, ones(3, 2), IDS
    ),
    "fused_moe: topk_weights is of shape [3, 8]": lambda: opweld.fused_moe(X, W13, W2, X, IDS),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    for _ in range(3):  # A signature that has come before must be refused as well.
        with pytest.raises(TypeError if " is torch." in message else ValueError, match=re.escape(message)):
            REFUSALS[message]()


def test_given_outputs_are_all_checked_before_one_is_written():
    weights = torch.zeros(3, 2)
    with pytest.raises(ValueError, match="topk_ids is of shape"):
        opweld.moe_topk_softmax(X, 2, weights, IDS[:2])
    assert not weights.any()


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("rope has no gradient for cos", lambda leaf: opweld.rope(Q, None, leaf.expand(5, 8), TABLE)[0]),
        (
            "gdn_gating_proj has no gradient for A_log",
            lambda leaf: opweld.gdn_gating_proj(X, X[:1], X[:1], leaf, ones(1))[0],
        ),
    ],
)
def test_a_missing_gradient_is_an_error_and_not_a_zero(message, call):
    with pytest.raises(RuntimeError, match=message):
        call(ones(1, requires_grad=True)).sum().backward()


def test_a_second_derivative_is_an_error():
    x = ones(3, 8, requires_grad=True)
    (grad,) = torch.autograd.grad(opweld.rms_norm(x, None, 1e-6).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="norm_backward has no gradient"):
        grad.sum().backward()
