"""Launches of the attention kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash import backward, config, forward, kept_weights, mask_gradient, packing
from opweld.custom_ops.attention.flash.call import Call, bytes_per_head, head_widths, padded_width
from opweld.custom_ops.attention.flash.hopper.config import serves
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
    if serves(call, q, k, v):
        hopper.attend(outputs, call, q, k, v)
        return
    tiles = config.forward_tiles(call.problem)
    jobs, slabs = q.shape[0] * q.shape[1] * call.count_tiles(q.shape[2], tiles.queries), call.count_slabs(tiles)[1]
    # A wide head loads ahead in its loop over the slabs. One slab of keys makes no loop, and yet leaves no more room.
    stages = tiles.stages if call.problem.width <= fake.MAX_HEAD_SIZE else 1
    arguments = {
        "out": call.target(out),
        "lse": lse,
        "shifted_lse": shifted_lse,
        "sinks": contiguous(call.sinks),
        "section": call.section,
        "EDGE_STAGES": stages if tiles.buffers_edges else 1,
        "STAGES": stages,
        **call.tiled(tiles, {"q": q}, {"k": k, "v": v}),
        **call.arguments,
    }
    steps = fake.summary_blocks(k.shape[2]) * fake.SUMMARY_BLOCK // tiles.keys
    batch = config.jobs_that_keep_weights(call.problem, tiles, jobs, steps) if slabs > 1 else 0
    if not batch:
        no_batches = {"kept": None, "first_job": None, "jobs": None}
        launch(forward.attention_forward, jobs * slabs, q.device, SLABS=slabs, **no_batches, **arguments)
        return
    kept = kept_weights.allocate(q, batch, steps, tiles)
    for first in range(0, jobs, batch):
        count = min(batch, jobs - first)
        launch(forward.attention_forward, count, q.device, SLABS=1, kept=kept, first_job=first, jobs=jobs, **arguments)
        kept_weights.sum_other_slabs(out, call, kept, count, tiles, v)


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
    exact_mean = any(grad.dtype == torch.float32 for grad in (grad_q, *grad_mask))
    # TMA counts the entries of the state in 32 bits.
    fits = not exact_mean and state.numel() < 2**31

    counters: Sequence[Tensor] = ()
    if fits and serves(call, grad_out, q, k, v, differentiates=True):
        counter, *counters = hopper.prepare_backward(call, state, grad_out, grad_lse, out, shifted_lse)
        hopper.differentiate_queries(grad_q, call, counter, state, grad_out, q, k, v)
    else:
        tiles = config.backward_query_tiles(call.problem)
        slabs = call.count_slabs(tiles)[0]
        launch(
            backward.attention_backward_queries,
            batch * heads * padded_len // tiles.queries * slabs,
            q.device,
            grad_q=call.target(grad_q),
            state=state,
            grad_lse=contiguous(grad_lse),
            EXACT_MEAN=exact_mean,
            shifted_lse=contiguous(shifted_lse),
            sinks=contiguous(call.sinks),
            section=call.section,
            scale=call.scale,
            SLABS=slabs,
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
    """The arguments of `Call.of` for packed sequences."""
    segments = cu_seqlens_q.shape[0] - 1 + packing.OUTER_SEGMENTS
    bounds = empty(q, (2, segments + 1), torch.int32)
    launch(
        packing.find_bounds,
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
    banding = (causal, bottom_right, window_left, window_right)
    settings = (scale, *banding, softcap, None, alibi_slopes, dropout_p, noise)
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
    """By warpgroups, if there are `counters` for their jobs."""
    (batch, heads, _, _), (_, kv_heads, k_len, _) = q.shape, k.shape
    tiles, gpu, group = config.backward_key_tiles(call.problem), call.problem.gpu, heads // kv_heads
    key_tiles = call.count_tiles(k_len, hopper.ROWS_PER_JOB if counters else tiles.keys)
    slabs = max(call.count_slabs(tiles))
    share = config.heads_per_key_program(gpu, group, batch * kv_heads * key_tiles * slabs)
    section = config.heads_per_section(gpu, bytes_per_head(q, grad_out), 1)
    partial_k, partial_v = (
        grad if share == group else empty(grad, (batch, heads // share, *grad.shape[2:]), torch.float32)
        for grad in (grad_k, grad_v)
    )
    if counters:
        hopper.differentiate_keys(partial_k, partial_v, call, counters, state, section, grad_out, q, k, v)
    else:
        launch(
            backward.attention_backward_keys,
            batch * heads // share * key_tiles * slabs,
            q.device,
            grad_k=call.target(partial_k),
            grad_v=call.target(partial_v),
            state=state,
            share=share,
            section=section,
            scale=call.scale,
            SLABS=slabs,
            **call.tiled(tiles, {"q": q, "grad_out": grad_out}, {"k": k, "v": v}),
            **call.arguments,
        )
    if share != group:
        _sum_shares(grad_k, grad_v, partial_k, partial_v)


def _sum_shares(grad_k: Tensor, grad_v: Tensor, shares_k: Tensor, shares_v: Tensor) -> None:
    (batch, kv_heads, k_len, head_size), value_size, rows = grad_k.shape, grad_v.shape[3], 16
    rows //= ceil_div(padded_width(max(head_size, value_size)), fake.MAX_HEAD_SIZE)
    launch(
        backward.sum_shares,
        batch * kv_heads * ceil_div(k_len, rows),
        grad_k.device,
        grad_k=strided(grad_k),
        grad_v=strided(grad_v),
        shares_k=strided(shares_k),
        shares_v=strided(shares_v),
        kv_heads=kv_heads,
        k_len=k_len,
        SHARES=shares_k.shape[1] // kv_heads,
        ROWS=rows,
        **head_widths(head_size, value_size),
    )


def _mask_gradient(grad: Tensor, call: Call, state: Tensor, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Where the mask is broadcast over the queries, each tile leaves its own sum, and those are added up last."""
    tiles, (batch, heads, rows, k_len) = config.mask_gradient_tiles(call.problem), grad.shape
    q_tiles, sums_queries = ceil_div(q.shape[2], tiles.queries), rows != q.shape[2]
    partial = empty(grad, (batch, heads, q_tiles, k_len), torch.float32) if sums_queries else grad
    launch(
        mask_gradient.mask_gradient,
        batch * heads * q_tiles * ceil_div(k_len, tiles.keys),
        q.device,
        grad_mask=strided(partial),
        state=state,
        mask_heads=heads,
        batch_share=q.shape[0] // batch,
        SUMS_QUERIES=sums_queries,
        IS_FLOAT32=q.dtype == torch.float32,
        **call.tiled(tiles, {"q": q, "grad_out": grad_out}, {"k": k, "v": v}),
        **{name: value for name, value in call.arguments.items() if name not in ("bounds", "segments", "mask_fill")},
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
    lse, mean_grad = state.unbind(2)
    scores = call.sinks.float()[:, None]
    if call.summary is not None:
        scores = scores - call.summary[..., -lse.shape[-1] :].view(torch.float32)
    probabilities = torch.exp2((scores * LOG2_E.value).clamp(max=forward.LARGEST_SINK.value) - lse)
    return -probabilities * mean_grad
