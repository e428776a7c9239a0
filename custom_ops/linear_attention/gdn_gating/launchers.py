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
        _few_tokens(_operands(g, beta, x, *parameters), g, None, NO_NORM)
    elif g.numel():
        _many_tokens(_operands(g, beta, x, *parameters), g, x)


def gdn_norm_gating_proj(outputs: tuple[Tensor, Tensor, Tensor], x: Tensor, *rest: Any) -> None:
    (normed, g, beta), parameters, norm = outputs, rest[:4], rest[4:]
    if _has_few_tokens(g) and x.shape[-1] <= WIDEST_FORWARD_ROW:
        _few_tokens(_operands(g, beta, x, *parameters), g, normed, norm_argument(*norm))
    else:
        rms_norm(normed, x, *norm, False, None)
        gdn_gating_proj((g, beta), normed, *parameters)


def _has_few_tokens(g: Tensor) -> bool:
    return 0 < g.numel() <= config.FEW_TOKENS * g.shape[-1]


def _operands(
    g: Tensor, beta: Tensor, x: Tensor, a_weight: Tensor, b_weight: Tensor, A_log: Tensor, dt_bias: Tensor
) -> dict[str, Any]:
    """The arguments that both kernels take."""
    heads, inputs = a_weight.shape
    return {
        "gates": (g, beta, contiguous(A_log), contiguous(dt_bias)),
        "x": strided_rows(x, inputs),
        "a_weight": strided(a_weight),
        "b_weight": strided(b_weight),
        "head_count": heads,
        "INPUTS": inputs,
        **pdl_options(device_info(x.device)),
    }


def _few_tokens(operands: dict[str, Any], g: Tensor, normed: Tensor | None, norm: Norm) -> None:
    inputs = operands["INPUTS"]
    tiles = config.few_token_tiles(inputs)
    launch(
        kernels.gates_of_few_tokens,
        g.numel(),
        g.device,
        normed=normed,
        norm=norm,
        DEPTH=tiles.depth,
        SHARE=power_of_two_above(ceil_div(inputs, g.shape[-1])),
        num_warps=tiles.warps,
        **operands,
    )


def _many_tokens(operands: dict[str, Any], g: Tensor, x: Tensor) -> None:
    rows, heads = g.numel() // g.shape[-1], g.shape[-1]
    tiles = config.many_token_tiles(device_info(x.device), rows, heads, x.element_size())
    launch(
        kernels.gates_of_many_tokens,
        ceil_div(rows, tiles.rows) * ceil_div(heads, tiles.heads),
        x.device,
        row_count=rows,
        ROWS=tiles.rows,
        HEADS=tiles.heads,
        DEPTH=tiles.depth,
        PRECISION=dot_precision(x.dtype),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        **operands,
    )
