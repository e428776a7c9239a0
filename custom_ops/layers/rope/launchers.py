"""Launches of the rotary embedding kernel."""

from functools import partial

from torch import Tensor

from opweld.custom_ops.layers.rope import config, kernels
from opweld.custom_ops.runtime.launch import ceil_div, launch, power_of_two_above, strided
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
    backward: bool,
) -> None:
    batch, q_heads, seq_len, head_size = q.shape
    k_heads = 0 if k is None else k.shape[1]
    channels = rotated_channels(q, rotary_dim, start)
    block_t, block_h = config.tile_shape(q_heads, k_heads, head_size)
    if cos.dim() == 2:
        cos, sin = cos[None], sin[None]
    launch(
        kernels.rope,
        ceil_div(batch * seq_len, block_t) * (ceil_div(q_heads, block_h) + ceil_div(k_heads, block_h)),
        q.device,
        q_out=outputs[0],
        k_out=outputs[1],
        q=strided(q),
        k=strided(k),
        cos=strided(cos),
        sin=strided(sin),
        num_tokens=batch * seq_len,
        seq_len=seq_len,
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
        BLOCK_T=block_t,
        BLOCK_H=block_h,
    )


rope = partial(_launch, backward=False)
rope_backward = partial(_launch, backward=True)
