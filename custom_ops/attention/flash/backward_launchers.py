"""Launches of attention's backward kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash import (
    backward,
    config,
    forward,
    mask_gradient,
    preprocess,
    saved_grads,
)
from opweld.custom_ops.attention.flash.call import Call, bytes_per_head, head_widths, padded_width
from opweld.custom_ops.attention.flash.hopper.config import dv_tiles, may_save_ds, serves
from opweld.custom_ops.attention.flash.launchers import as_one_batch
from opweld.custom_ops.common.numerics import LOG2_E
from opweld.custom_ops.runtime.gluon_internals import GLUON
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, strided
from opweld.fake_impls import flash as fake
from opweld.fake_impls.checks import absent, empty

if GLUON.is_on:
    with GLUON.attempt():
        from opweld.custom_ops.attention.flash.hopper import launchers as hopper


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

    operands, gpu, group = (grad_out, q, k, v), call.problem.gpu, heads // k.shape[1]
    by_warpgroups = fits and serves(call, *operands, differentiates=True)
    is_wide = fits and call.problem.width > fake.MAX_HEAD_SIZE
    saving = _saving(call, q, k, is_wide) if is_wide or (by_warpgroups and may_save_ds(call)) else None
    tiles = config.backward_key_tiles(call.problem)
    key_tiles = call.count_tiles(k.shape[2], fake.SUMMARY_BLOCK if by_warpgroups else tiles.block_n)
    key_tiles *= max(call.split_d(tiles))
    split = (
        saving.heads_per_split if saving else config.heads_per_dkdv_split(gpu, group, batch * k.shape[1] * key_tiles)
    )
    partials = [
        grad if split == group else empty(grad, (batch, heads // split, *grad.shape[2:]), torch.float32)
        for grad in (grad_k, grad_v)
    ]

    if by_warpgroups or saving:
        counters = _preprocess(call, state, grad_out, grad_lse, out, shifted_lse)
    if saving:
        _through_scratch(
            (grad_q, *partials), call, saving.heads, counters[1:] if by_warpgroups else None, state, *operands
        )
    elif by_warpgroups:
        hopper.differentiate_queries(grad_q, call, counters[0], state, *operands)
        hopper.differentiate_keys(partials, call, counters[1:], state, range(batch * heads), None, *operands)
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
        _key_gradients(partials, call, batch * heads // split * key_tiles, state, *operands)
    if split != group:
        _reduce_dkdv(grad_k, grad_v, *partials)
    if call.sinks is not None:
        grad_sinks.copy_(_sink_gradients(call, state[..., :q_len]).sum((0, 2)))
    for grad in grad_mask:
        if grad.shape[3] == 1:
            grad.copy_(_row_shift_gradients(call, state[..., :q_len], grad_lse)[..., None].sum_to_size(grad.shape))
        else:
            _mask_gradient(grad, call, state, grad_out, q, k, v)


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
    flash_attention_backward(grads, grad_out[None], grad_lse, out[None], shifted_lse, *as_one_batch(*rest))


def _saving(call: Call, q: Tensor, k: Tensor, is_wide: bool) -> config.Saving | None:
    if call.segments is not None or k.shape[2] == 0:
        return None
    (batch, heads, q_len, _), key_tiles = q.shape, fake.summary_blocks(k.shape[2])
    head_bytes = (1 + is_wide) * fake.summary_blocks(q_len) * key_tiles * fake.SUMMARY_BLOCK**2 * q.itemsize
    programs = key_tiles * ceil_div(call.problem.width, fake.MAX_HEAD_SIZE)
    room = min(
        config.SAVED_BYTES, config.SAVED_BYTES if is_wide else config.SAVED_PER_QUERY_BYTE * q.numel() * q.itemsize
    )
    saving = config.saving_of(call.problem.gpu, batch * heads, heads // k.shape[1], room // head_bytes, programs)
    return saving if saving and (is_wide or saving.fills_the_gpu or saving.heads == batch * heads) else None


def _preprocess(
    call: Call, state: Tensor, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, shifted_lse: Tensor
) -> tuple[Tensor, ...]:
    """Fills `state`. Returns a counter for each launch by warpgroups that may follow, the queries' first."""
    (batch, heads, q_len, value_size), width = out.shape, padded_width(out.shape[3])
    counters = tuple(empty(out, (1,), torch.int32) for _ in range(2 if dv_tiles(call.problem) is None else 3))
    block_m = min(config.STATE_VALUES // width, fake.SUMMARY_BLOCK)
    launch(
        preprocess.backward_preprocess,
        batch * heads * state.shape[3] // block_m,
        out.device,
        state=state,
        counters=counters,
        grad_out=call.target(grad_out),
        grad_lse=contiguous(grad_lse),
        out=call.target(out),
        shifted_lse=contiguous(shifted_lse),
        bounds=call.arguments["bounds"],
        segments=call.segments,
        q_total=q_len,
        heads=heads,
        VALUE_SIZE=value_size,
        VALUE_SIZE_PADDED=width,
        BLOCK_M=block_m,
    )
    return counters


def _through_scratch(
    grads: Sequence[Tensor],
    call: Call,
    count: int,
    counters: tuple[Tensor, ...] | None,
    state: Tensor,
    *operands: Tensor,
) -> None:
    """`count` heads at a time. With `counters`, dK and dV are taken by warpgroups."""
    (grad_q, grad_k, grad_v), (grad_out, q, k, _) = grads, operands
    total, ds = q.shape[0] * q.shape[1], saved_grads.allocate(q, k, count)
    p = ds if counters else saved_grads.allocate(q, k, count)
    for first in range(0, total, count):
        heads = range(first, min(first + count, total))
        if counters:
            hopper.differentiate_keys((grad_k, grad_v), call, counters, state, heads, ds, *operands)
        else:
            saved_grads.save_scores((p, ds), call, heads, state, *operands)
            saved_grads.multiply_for_keys(grad_v, call, heads, p, grad_out, call.arguments["keep_scale"] or 1.0)
            saved_grads.multiply_for_keys(grad_k, call, heads, ds, q, call.scale)
        saved_grads.multiply_for_queries(grad_q, call, heads, ds, k, counters)


def _key_gradients(grads: Sequence[Tensor], call: Call, programs: int, state: Tensor, *operands: Tensor) -> None:
    (grad_out, q, k, v), tiles = operands, config.backward_key_tiles(call.problem)
    launch(
        backward.attention_backward_keys,
        programs,
        q.device,
        grad_k=call.target(grads[0]),
        grad_v=call.target(grads[1]),
        state=state,
        heads_per_split=q.shape[1] // grads[0].shape[1],
        l2_swizzle=config.l2_swizzle_heads(call.problem.gpu, bytes_per_head(q, grad_out), 1),
        scale=call.scale,
        SPLIT_D=max(call.split_d(tiles)),
        **call.tiled(tiles, {"q": q, "grad_out": grad_out}, {"k": k, "v": v}),
        **call.arguments,
    )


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
