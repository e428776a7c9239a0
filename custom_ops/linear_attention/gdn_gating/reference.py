"""The gates of a gated delta net in plain torch."""

import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.layers.norm.reference import rms_norm
from opweld.fake_impls.checks import accumulator_dtype


def gdn_gating_proj(
    x: Tensor, a_weight: Tensor, b_weight: Tensor, A_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    wide = accumulator_dtype(x)
    a, b = F.linear(x, a_weight).to(wide), F.linear(x, b_weight).to(wide)
    return -A_log.to(wide).exp() * F.softplus(a + dt_bias.to(wide)), b.sigmoid()


def gdn_norm_gating_proj(
    x: Tensor,
    a_weight: Tensor,
    b_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
    weight_offset: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    normed = rms_norm(x, norm_weight, eps, weight_offset)
    return normed, *gdn_gating_proj(normed, a_weight, b_weight, A_log, dt_bias)
