"""Launches of the rotary embedding kernel."""

from functools import partial

from torch import Tensor

from opweld.custom_ops.layers.rope import config, kernels
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided
from opweld.fake_impls.rope import rotated_channels


def _launch(
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    layout: str,
    rotary_dim: int | None,
    start: int,
    *,
    backward: bool = False,
    out_start: int = 0,
    norm: str | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float | None = None,
) -> None:
    batch, q_heads, seq_len, head_size = q.shape
    k_heads = 0 if k is None else k.shape[1]
    channels = rotated_channels(q, rotary_dim, start)
    block_t, block_h, num_warps = config.tiles(q_heads, k_heads, head_size, channels, norm)
    if cos.dim() == 2:
        cos, sin = cos[None], sin[None]
    operands = {"q": strided(q), "k": strided(k), "cos": strided(cos), "sin": strided(sin)}
    launch(
        kernels.rope,
        ceil_div(batch * seq_len, block_t) * (ceil_div(q_heads, block_h) + ceil_div(k_heads, block_h)),
        q.device,
        q_out=outputs[0],
        k_out=outputs[1],
        **operands,
        q_weight=contiguous(q_weight),
        k_weight=contiguous(k_weight),
        num_tokens=batch * seq_len,
        seq_len=seq_len,
        out_start=out_start,
        out_len=outputs[0].shape[2],
        eps=eps,
        weight_offset=weight_offset,
        NORM=norm,
        Q_HEADS=q_heads,
        K_HEADS=k_heads,
        HEAD_SIZE=head_size,
        HEAD_SIZE_PADDED=power_of_two_above(head_size),
        START=start,
        HALF_DIM=channels // 2,
        HALF_DIM_PADDED=power_of_two_above(channels // 2),
        PER_CHANNEL=cos.shape[-1] == channels,
        LAYOUT=layout,
        BACKWARD=backward,
        STRIDE_UNIT=config.stride_unit(stride for each in operands.values() if each for stride in each[1:-1]),
        BLOCK_T=block_t,
        BLOCK_H=block_h,
        num_warps=num_warps,
    )


rope = partial(_launch, backward=False)
rope_backward = partial(_launch, backward=True)


def qk_norm_rope(
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    layout: str,
    rotary_dim: int | None,
    start: int,
    weight_offset: float,
    across_heads: bool,
    q_prefix: Tensor | None,
    k_prefix: Tensor | None,
    q_prefix_weight: Tensor | None,
    k_prefix_weight: Tensor | None,
) -> None:
    rotate = partial(_launch, outputs, norm="token" if across_heads else "head", eps=eps, weight_offset=weight_offset)
    rotation = (cos, sin, layout, rotary_dim, start)
    if q_prefix is not None:
        rotate(q_prefix, k_prefix, *rotation, q_weight=q_prefix_weight, k_weight=k_prefix_weight)
    rotate(q, k, *rotation, q_weight=q_weight, k_weight=k_weight, out_start=outputs[0].shape[2] - q.shape[2])
