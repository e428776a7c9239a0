"""Launches of the attention kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash import backward, config, forward, mask_gradient, saved_probs, varlen
from opweld.custom_ops.attention.flash.call import Call, bytes_per_head, head_widths, padded_width
from opweld.custom_ops.attention.flash.hopper.config import narrow_tiles, serves
from opweld.custom_ops.common.numerics import LOG2_E
from opweld.custom_ops.runtime.gluon_internals import GLUON
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, strided
from opweld.fake_impls import flash as fake
from opweld.fake_impls.checks import absent, empty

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


def flash_attention_backward(
    outputs: tuple[Tensor, ...],
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    shifted_lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *rest: Any,
) -> None:
    """A fifth output is the mask's gradient."""
    grad_q, grad_k, grad_v, grad_sinks, *grad_mask = outputs
    if out.numel() == 0:
        for grad in outputs:
            grad.zero_()
        return
    call = Call.of(q, k, v, *rest)
    batch, heads, q_len, _ = q.shape
    padded_len = call.count_tiles(q_len, fake.SUMMARY_BLOCK) * fake.SUMMARY_BLOCK
    state = empty(q, (batch, heads, 2, padded_len), torch.float32)
    exact_delta = any(grad.dtype == torch.float32 for grad in (grad_q, *grad_mask))
    # TMA counts the entries of the state in 32 bits.
    fits = not exact_delta and state.numel() < 2**31

    counters: Sequence[Tensor] = ()
    if fits and serves(call, grad_out, q, k, v, differentiates=True):
        counter, *counters = hopper.backward_preprocess(call, state, grad_out, grad_lse, out, shifted_lse)
        hopper.differentiate_queries(grad_q, call, counter, state, grad_out, q, k, v)
    else:
        tiles = config.backward_query_tiles(call.problem)
        split_d = call.split_d(tiles)[0]
        launch(
            backward.attention_backward_queries,
            batch * heads * padded_len // tiles.block_m * split_d,
            q.device,
            grad_q=call.target(grad_q),
            state=state,
            grad_lse=contiguous(grad_lse),
            EXACT_DELTA=exact_delta,
            shifted_lse=contiguous(shifted_lse),
            sinks=contiguous(call.sinks),
            l2_swizzle=call.l2_swizzle,
            scale=call.scale,
            SPLIT_D=split_d,
            **call.tiled(tiles, {"q": q, "grad_out": grad_out, "out": out}, {"k": k, "v": v}),
            **call.arguments,
        )
    _key_gradients(grad_k, grad_v, call, state, counters, grad_out, q, k, v)
    if call.sinks is not None:
        grad_sinks.copy_(_sink_gradients(call, state[..., :q_len]).sum((0, 2)))
    for grad in grad_mask:
        if grad.shape[3] == 1:
            grad.copy_(_row_shift_gradients(call, state[..., :q_len], grad_lse)[..., None].sum_to_size(grad.shape))
        else:
            _mask_gradient(grad, call, state, grad_out, q, k, v)


def varlen_attention(outputs: tuple[Tensor, Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    flash_attention((outputs[0][None], *outputs[1:]), *_as_one_batch(q, k, v, *rest))


def varlen_attention_backward(
    outputs: tuple[Tensor, Tensor, Tensor],
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    shifted_lse: Tensor,
    *rest: Any,
) -> None:
    grad_q, grad_k, grad_v = outputs
    grads = (grad_q[None], grad_k[None], grad_v[None], absent(out))
    flash_attention_backward(grads, grad_out[None], grad_lse, out[None], shifted_lse, *_as_one_batch(*rest))


def _as_one_batch(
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


def _key_gradients(
    grad_k: Tensor,
    grad_v: Tensor,
    call: Call,
    state: Tensor,
    counters: Sequence[Tensor],
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> None:
    """By warpgroups, if there are `counters` for their tiles."""
    (batch, heads, _, _), (_, kv_heads, k_len, _) = q.shape, k.shape
    tiles, gpu, num_queries_per_kv = config.backward_key_tiles(call.problem), call.problem.gpu, heads // kv_heads
    num_n_blocks = call.count_tiles(k_len, hopper.ROWS_PER_TILE if counters else tiles.block_n)
    split_d = max(call.split_d(tiles))
    heads_per_split = config.heads_per_dkdv_split(gpu, num_queries_per_kv, batch * kv_heads * num_n_blocks * split_d)
    l2_swizzle = config.l2_swizzle_heads(gpu, bytes_per_head(q, grad_out), 1)
    is_split = heads_per_split != num_queries_per_kv
    partial_k, partial_v = (
        empty(grad, (batch, heads // heads_per_split, *grad.shape[2:]), torch.float32) if is_split else grad
        for grad in (grad_k, grad_v)
    )
    if counters:
        hopper.differentiate_keys(partial_k, partial_v, call, counters, state, l2_swizzle, grad_out, q, k, v)
    else:
        launch(
            backward.attention_backward_keys,
            batch * heads // heads_per_split * num_n_blocks * split_d,
            q.device,
            grad_k=call.target(partial_k),
            grad_v=call.target(partial_v),
            state=state,
            heads_per_split=heads_per_split,
            l2_swizzle=l2_swizzle,
            scale=call.scale,
            SPLIT_D=split_d,
            **call.tiled(tiles, {"q": q, "grad_out": grad_out}, {"k": k, "v": v}),
            **call.arguments,
        )
    if is_split:
        _reduce_dkdv(grad_k, grad_v, partial_k, partial_v)


def _reduce_dkdv(grad_k: Tensor, grad_v: Tensor, partial_k: Tensor, partial_v: Tensor) -> None:
    (batch, kv_heads, k_len, head_size), value_size, block_n = grad_k.shape, grad_v.shape[3], 16
    block_n //= ceil_div(padded_width(max(head_size, value_size)), fake.MAX_HEAD_SIZE)
    launch(
        backward.reduce_dkdv,
        batch * kv_heads * ceil_div(k_len, block_n),
        grad_k.device,
        grad_k=strided(grad_k),
        grad_v=strided(grad_v),
        partial_k=strided(partial_k),
        partial_v=strided(partial_v),
        kv_heads=kv_heads,
        k_len=k_len,
        NUM_SPLITS=partial_k.shape[1] // kv_heads,
        BLOCK_N=block_n,
        **head_widths(head_size, value_size),
    )


def _mask_gradient(grad: Tensor, call: Call, state: Tensor, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Where the mask is broadcast over the queries, each tile leaves its own sum, and those are added up last."""
    tiles, (batch, heads, rows, k_len) = config.mask_gradient_tiles(call.problem), grad.shape
    num_m_blocks, sums_queries = ceil_div(q.shape[2], tiles.block_m), rows != q.shape[2]
    partial = empty(grad, (batch, heads, num_m_blocks, k_len), torch.float32) if sums_queries else grad
    launch(
        mask_gradient.mask_gradient,
        batch * heads * num_m_blocks * ceil_div(k_len, tiles.block_n),
        q.device,
        grad_mask=strided(partial),
        state=state,
        mask_heads=heads,
        batch_share=q.shape[0] // batch,
        SUMS_QUERIES=sums_queries,
        IS_FLOAT32=q.dtype == torch.float32,
        **call.tiled(tiles, {"q": q, "grad_out": grad_out}, {"k": k, "v": v}),
        **{name: value for name, value in call.arguments.items() if name not in ("bounds", "segments")},
    )
    if sums_queries:
        grad.copy_(partial.sum(2, keepdim=True))


def _row_shift_gradients(call: Call, state: Tensor, grad_lse: Tensor | None) -> Tensor:
    """Of a number added to all of a row's scores. Summed over the keys, it would be mostly rounding.

    Were the sink shifted too, only the log-sum-exp would change.
    """
    lse = state[:, :, 0]
    grads = torch.zeros_like(lse) if grad_lse is None else grad_lse.where(lse != math.inf, 0)
    return grads if call.sinks is None else grads - _sink_gradients(call, state)


def _sink_gradients(call: Call, state: Tensor) -> Tensor:
    """From each row. A sink is one more column of the softmax, whose probability has a gradient of 0."""
    assert call.sinks is not None
    lse, delta = state.unbind(2)
    scores = call.sinks.float()[:, None]
    if call.summary is not None:
        scores = scores - call.summary[..., -lse.shape[-1] :].view(torch.float32)
    probabilities = torch.exp2((scores * LOG2_E.value).clamp(max=forward.LARGEST_SINK.value) - lse)
    return -probabilities * delta
