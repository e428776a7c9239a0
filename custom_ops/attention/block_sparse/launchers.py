"""Launches of the block-sparse kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.custom_ops.attention.block_sparse import attend, block_list, config
from opweld.custom_ops.attention.flash.call import head_widths, padded_width, uses_tma
from opweld.custom_ops.attention.flash.config import Problem
from opweld.custom_ops.common.numerics import LOG2_E
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.tiles import tile_source
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.block_sparse import block_sizes
from opweld.fake_impls.checks import empty


def blitz_sparse_attention(
    outputs: tuple[Tensor, Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sabi: Tensor | None,
    scale_value: float,
    actual_seq_lengths: Tensor | None,
    actual_seq_lengths_kv: Tensor | None,
    block_shape: Sequence[int] | None,
    softmax_lse_flag: bool,
    atten_mask: Tensor | None,
) -> None:
    (out, lse), (batch, heads, q_len, head_size), (_, kv_heads, k_len, value_size) = outputs, query.shape, value.shape
    if out.numel() == 0:
        return
    if scale_value < 0:
        # The kernel scales a row's maximum rather than the row.
        query, scale_value = -query, -scale_value
    gpu, (q_block, k_block) = device_info(query.device), block_sizes(block_shape)
    width, mask = padded_width(max(head_size, value_size)), strided(atten_mask, rank=4)
    tiles = config.attention_tiles(Problem(gpu, query.dtype, width, q_len, mask_bytes=0 if mask is None else 1))
    tma = uses_tma(gpu, query, key, value)
    launch(
        attend.attend_to_blocks,
        batch * heads * ceil_div(q_len, tiles.block_m),
        query.device,
        out=strided(out),
        lse=lse if softmax_lse_flag else None,
        q=tile_source(query, tiles.block_m, padded_width(head_size), tma),
        k=tile_source(key, tiles.block_n, padded_width(head_size), tma),
        v=tile_source(value, tiles.block_n, padded_width(value_size), tma),
        block_lists=None if sabi is None else _block_lists(sabi, actual_seq_lengths_kv, batch, heads, k_len, k_block),
        hidden=mask and (*mask, k_len),
        q_lengths=strided(actual_seq_lengths),
        k_lengths=strided(actual_seq_lengths_kv),
        q_len=q_len,
        k_len=k_len,
        heads=heads,
        num_queries_per_kv=heads // kv_heads,
        q_block=q_block,
        score_scale=scale_value * LOG2_E.value,
        KEY_BLOCK=k_block,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        PRECISION=dot_precision(query.dtype),
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        maxnreg=tiles.maxnreg,
        **head_widths(head_size, value_size),
        **pdl_options(gpu),
    )


def _block_lists(sabi: Tensor, k_lengths: Tensor | None, batch: int, heads: int, k_len: int, k_block: int) -> Tensor:
    _, _, q_blocks, entries = sabi.shape
    rows, k_blocks = batch * heads * q_blocks, ceil_div(k_len, k_block)
    step = config.listing_step(k_blocks)
    block_lists = empty(sabi, (rows, 1 + k_blocks), torch.int32)
    launch(
        block_list.list_blocks,
        rows,
        sabi.device,
        block_lists=block_lists,
        sabi=strided(sabi),
        k_lengths=strided(k_lengths),
        heads=heads,
        q_blocks=q_blocks,
        entries=entries,
        k_len=k_len,
        KEY_BLOCK=k_block,
        STEP=step,
        num_warps=ceil_div(step, 64),
        **pdl_options(device_info(sabi.device)),
    )
    return block_lists
