"""Launches of attention's forward kernels."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash import config, forward, saved_probs, varlen
from opweld.custom_ops.attention.flash.call import Call
from opweld.custom_ops.attention.flash.hopper.config import narrow_tiles, serves
from opweld.custom_ops.runtime.gluon_internals import GLUON
from opweld.custom_ops.runtime.launch import contiguous, launch, strided
from opweld.fake_impls import flash as fake
from opweld.fake_impls.checks import empty

if GLUON.is_on:
    with GLUON.attempt():
        from opweld.custom_ops.attention.flash.hopper import launchers as hopper


def flash_attention(outputs: tuple[Tensor, Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    out, lse, shifted_lse = outputs
    if out.numel() == 0:
        return
    call = Call.of(q, k, v, *rest)
    if call.arguments["score_scale"] < 0:
        # The kernel scales a row's maximum rather than the row, which is right only for a positive factor.
        q = -q
        call.arguments["score_scale"] *= -1
    if narrow := narrow_tiles(call, q, k, v):
        hopper.attend_with_narrow_heads(outputs, call, narrow, q, k, v)
        return
    if serves(call, q, k, v):
        hopper.attend(outputs, call, q, k, v)
        return
    tiles = config.forward_tiles(call.problem)
    total_tiles, split_d = q.shape[0] * q.shape[1] * call.count_tiles(q.shape[2], tiles.block_m), call.split_d(tiles)[1]
    # A wide head loads ahead in its loop over the channels. A narrow key makes no loop, and yet leaves no more room.
    stages = tiles.num_stages if call.problem.width <= fake.MAX_HEAD_SIZE else 1
    arguments = {
        "out": call.target(out),
        "lse": lse,
        "shifted_lse": shifted_lse,
        "sinks": contiguous(call.sinks),
        "l2_swizzle": call.l2_swizzle,
        "MASKED_STAGES": stages if tiles.pipelines_mask_blocks else 1,
        "STAGES": stages,
        **call.tiled(tiles, {"q": q}, {"k": k, "v": v}),
        **call.arguments,
    }
    steps = fake.summary_blocks(k.shape[2]) * fake.SUMMARY_BLOCK // tiles.block_n
    batch = config.tiles_that_save_probs(call.problem, tiles, total_tiles, steps) if split_d > 1 else 0
    if not batch:
        no_batches = {"saved": None, "first_tile": None, "total_tiles": None}
        launch(forward.attention_forward, total_tiles * split_d, q.device, SPLIT_D=split_d, **no_batches, **arguments)
        return
    saved = saved_probs.allocate(q, batch, steps, tiles)
    for first in range(0, total_tiles, batch):
        count = min(batch, total_tiles - first)
        batching = {"saved": saved, "first_tile": first, "total_tiles": total_tiles}
        launch(forward.attention_forward, count, q.device, SPLIT_D=1, **batching, **arguments)
        saved_probs.finish_later_splits(out, call, saved, count, tiles, v)


def varlen_attention(outputs: tuple[Tensor, Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    flash_attention((outputs[0][None], *outputs[1:]), *as_one_batch(q, k, v, *rest))


def as_one_batch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    scale: float | None,
    causal: bool,
    bottom_right: bool,
    window_left: int,
    window_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    noise: Tensor | None,
) -> tuple[Any, ...]:
    """The arguments of `Call.of` for a varlen batch."""
    segments = cu_seqlens_q.shape[0] - 1 + varlen.OUTER_SEGMENTS
    bounds = empty(q, (2, segments + 1), torch.int32)
    launch(
        varlen.find_bounds,
        bounds.shape[0],
        q.device,
        bounds=bounds,
        cu_seqlens_q=strided(cu_seqlens_q),
        cu_seqlens_k=strided(cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k),
        q_len=q.shape[1],
        k_len=k.shape[1],
        segments=segments,
        BLOCK=config.bounds_per_step(segments + 1),
    )
    windowing = (causal, bottom_right, window_left, window_right)
    settings = (scale, *windowing, softcap, None, alibi_slopes, dropout_p, noise)
    return q[None], k[None], v[None], None, None, None, *settings, bounds
