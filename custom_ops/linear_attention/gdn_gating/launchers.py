"""Launches of the gating kernels."""

from typing import Any

from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.layers.norm.config import WIDEST_FORWARD_ROW
from opweld.custom_ops.layers.norm.launchers import rms_norm
from opweld.custom_ops.layers.norm.prologue import NO_NORM, Norm, norm_argument
from opweld.custom_ops.linear_attention.gdn_gating import config, kernels
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided, strided_rows
from opweld.custom_ops.runtime.precision import dot_precision


def gdn_gating_proj(outputs: tuple[Tensor, Tensor], x: Tensor, *parameters: Tensor) -> None:
    g, beta = outputs
    if _has_few_tokens(g):
        _gemv(_operands(g, beta, x, *parameters), g, None, NO_NORM)
    elif g.numel():
        _gemm(_operands(g, beta, x, *parameters), g, x)


def gdn_norm_gating_proj(outputs: tuple[Tensor, Tensor, Tensor], x: Tensor, *rest: Any) -> None:
    (normed, g, beta), parameters, norm = outputs, rest[:4], rest[4:]
    if _has_few_tokens(g) and x.shape[-1] <= WIDEST_FORWARD_ROW:
        _gemv(_operands(g, beta, x, *parameters), g, normed, norm_argument(*norm))
    else:
        rms_norm(normed, x, *norm, False, None)
        gdn_gating_proj((g, beta), normed, *parameters)


def _has_few_tokens(g: Tensor) -> bool:
    return 0 < g.numel() <= config.FEW_TOKENS * g.shape[-1]


def _operands(
    g: Tensor, beta: Tensor, x: Tensor, a_weight: Tensor, b_weight: Tensor, A_log: Tensor, dt_bias: Tensor
) -> dict[str, Any]:
    """The arguments that both kernels take."""
    num_heads, K = a_weight.shape
    return {
        "gates": (g, beta, contiguous(A_log), contiguous(dt_bias)),
        "x": strided_rows(x, K),
        "a_weight": strided(a_weight),
        "b_weight": strided(b_weight),
        "num_heads": num_heads,
        "K": K,
        **pdl_options(device_info(x.device)),
    }


def _gemv(operands: dict[str, Any], g: Tensor, normed: Tensor | None, norm: Norm) -> None:
    K = operands["K"]
    tiles = config.gemv_tiles(K)
    launch(
        kernels.gdn_gating_gemv,
        g.numel(),
        g.device,
        normed=normed,
        norm=norm,
        BLOCK_K=tiles.block_k,
        BLOCK_NORM=power_of_two_above(ceil_div(K, g.shape[-1])),
        num_warps=tiles.num_warps,
        **operands,
    )


def _gemm(operands: dict[str, Any], g: Tensor, x: Tensor) -> None:
    M, num_heads = g.numel() // g.shape[-1], g.shape[-1]
    tiles = config.gemm_tiles(device_info(x.device), M, num_heads, x.element_size())
    launch(
        kernels.gdn_gating_gemm,
        ceil_div(M, tiles.block_m) * ceil_div(num_heads, tiles.block_h),
        x.device,
        M=M,
        BLOCK_M=tiles.block_m,
        BLOCK_H=tiles.block_h,
        BLOCK_K=tiles.block_k,
        PRECISION=dot_precision(x.dtype),
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        **operands,
    )
