"""Launches of the compressor."""

from torch import Tensor

from opweld.custom_ops.attention.compressor import config
from opweld.custom_ops.attention.compressor.pool import pool
from opweld.custom_ops.attention.compressor.state import update_state
from opweld.custom_ops.common.products import unrounded_linear
from opweld.custom_ops.runtime.launch import contiguous, launch, power_of_two_above, strided, strided_rows
from opweld.fake_impls.compressor import given_state
from opweld.fake_impls.paging import capacity_of


def compressor(
    out: Tensor,
    x: Tensor,
    wkv: Tensor,
    wgate: Tensor,
    state: Tensor | None,
    ape: Tensor,
    norm_weight: Tensor,
    sin: Tensor,
    cos: Tensor,
    table: Tensor | None,
    cu_seqlens: Tensor | None,
    seqused: Tensor | None,
    start_pos: Tensor | None,
    rotary: int,
    ratio: int,
    windows: int,
    eps: float,
) -> None:
    if out.numel() == 0:
        return
    size, extent, state = out.shape[-1], x.shape[-2], given_state(state)
    num_seqs = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    capacity = 0 if state is None else capacity_of(state, table)
    common = {
        "state": strided(state),
        "table": strided(table),
        "values": unrounded_linear(x, wkv),
        "gates": unrounded_linear(x, wgate),
        "ape": strided(ape),
        "lengths": (contiguous(cu_seqlens), contiguous(seqused), contiguous(start_pos)),
        "num_seqs": num_seqs,
        "extent": extent,
        "num_pages": 0 if state is None else state.shape[0],
        "capacity": capacity,
        "PAGE_SIZE": None if state is None else state.shape[1],
        "RATIO": ratio,
    }
    tiles = config.pool_tiles(windows * ratio, size)
    launch(
        pool,
        out.numel() // size,
        x.device,
        out=out,
        norm_weight=contiguous(norm_weight),
        sin=strided_rows(sin, rotary) if rotary else None,
        cos=strided_rows(cos, rotary) if rotary else None,
        eps=eps,
        WINDOWS=windows,
        SIZE=size,
        ROTARY_DIM=rotary,
        BLOCK_N=tiles.block_n,
        BLOCK_D=tiles.block_d,
        num_warps=tiles.num_warps,
        **common,
    )
    if state is not None:  # In a launch of its own, since a ring's new rows replace some that the pooling reads.
        tokens = num_seqs * min(extent, capacity) if cu_seqlens is None else extent
        width = windows * size
        launch(update_state, tokens, x.device, WIDTH=width, BLOCK_D=power_of_two_above(width), **common)
