"""Launches of the attention kernels."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.attention import backward, config, forward, mask_gradient, packing
from opweld.custom_ops.attention import summary as summary_kernels
from opweld.custom_ops.attention.band import band_of
from opweld.custom_ops.attention.dropout import dropout_arguments
from opweld.custom_ops.runtime.card import card_of
from opweld.custom_ops.runtime.launch import ceil_div, launch, packed, power_of_two_above, strided
from opweld.custom_ops.runtime.numerics import dot_precision
from opweld.custom_ops.runtime.tiles import tile_source, tma_can_read
from opweld.fake_impls import attention as fake
from opweld.fake_impls.checks import absent, empty

_LOG2_E = math.log2(math.e)


def summarize_mask(
    summary: Tensor,
    mask: Tensor,
    q_len: int,
    k_len: int,
    causal: bool,
    bottom_right: bool,
    window_left: int,
    window_right: int,
    mask_fill: float | None,
) -> None:
    batch, heads, _ = summary.shape
    q_blocks, k_blocks = fake.summary_blocks(q_len), fake.summary_blocks(k_len)
    kinds = empty(mask, (batch * heads * q_blocks * k_blocks,), torch.int8)
    shared = {"summary": strided(summary), "q_len": q_len, "k_len": k_len, "heads": heads}
    band = band_of(q_len, k_len, causal, bottom_right, window_left, window_right)
    reading = {"mask": mask_argument(mask, k_len), "mask_fill": mask_fill, **band._asdict(), **shared}
    rows, device = 4, mask.device
    launch(
        summary_kernels.find_shifts, batch * heads * ceil_div(q_len, rows), device, ROWS=rows, COLUMNS=1024, **reading
    )
    launch(
        summary_kernels.classify_blocks,
        kinds.numel(),
        device,
        kinds=kinds,
        ROWS=16,
        **reading,
    )
    launch(summary_kernels.plan_lines, batch * heads * (q_blocks + k_blocks), device, kinds=kinds, BLOCKS=64, **shared)


def flash_attention(outputs: tuple[Tensor, Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    out, lse, shifted_lse = outputs
    if out.numel() == 0:
        return
    call = _Call.of(q, k, v, *rest)
    arguments = call.arguments
    if arguments["score_scale"] < 0:
        # The kernel scales a row's maximum rather than the row, which is right only for a positive factor.
        q, arguments = -q, arguments | {"score_scale": -arguments["score_scale"]}
    tiles = config.forward_tiles(call.problem)
    slabs = call.count_slabs(tiles)[1]
    launch(
        forward.attention_forward,
        q.shape[0] * q.shape[1] * call.count_tiles(q.shape[2], tiles.queries) * slabs,
        q.device,
        out=call.target(out),
        lse=lse,
        shifted_lse=shifted_lse,
        sinks=packed(call.sinks),
        section=call.section,
        EDGE_STAGES=tiles.stages if tiles.buffers_edges else 1,
        STAGES=tiles.stages,
        SLABS=slabs,
        **call.tiled(tiles, {"q": q}, {"k": k, "v": v}),
        **arguments,
    )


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
    call = _Call.of(q, k, v, *rest)
    (batch, heads, q_len, _), (_, kv_heads, k_len, _) = q.shape, k.shape
    padded_len = call.count_tiles(q_len, fake.SUMMARY_BLOCK) * fake.SUMMARY_BLOCK
    state = empty(q, (batch, heads, 2, padded_len), torch.float32)
    shared = {"state": state, "scale": call.scale, **call.arguments}

    tiles = config.backward_query_tiles(call.problem)
    slabs = call.count_slabs(tiles)[0]
    launch(
        backward.attention_backward_queries,
        batch * heads * padded_len // tiles.queries * slabs,
        q.device,
        grad_q=call.target(grad_q),
        grad_lse=packed(grad_lse),
        EXACT_MEAN=any(grad.dtype == torch.float32 for grad in (grad_q, *grad_mask)),
        shifted_lse=packed(shifted_lse),
        sinks=packed(call.sinks),
        section=call.section,
        SLABS=slabs,
        **call.tiled(tiles, {"q": q, "grad_out": grad_out, "out": out}, {"k": k, "v": v}),
        **shared,
    )

    tiles = config.backward_key_tiles(call.problem)
    card, group, key_tiles = call.problem.card, heads // kv_heads, call.count_tiles(k_len, tiles.keys)
    slabs = max(call.count_slabs(tiles))
    share = config.heads_per_key_program(card, group, batch * kv_heads * key_tiles * slabs)
    partial_k, partial_v = (
        grad if share == group else empty(grad, (batch, heads // share, *grad.shape[2:]), torch.float32)
        for grad in (grad_k, grad_v)
    )
    launch(
        backward.attention_backward_keys,
        batch * heads // share * key_tiles * slabs,
        q.device,
        grad_k=call.target(partial_k),
        grad_v=call.target(partial_v),
        share=share,
        SLABS=slabs,
        section=config.heads_per_section(card, _bytes_per_head(q, out), 1),
        **call.tiled(tiles, {"q": q, "grad_out": grad_out}, {"k": k, "v": v}),
        **shared,
    )
    if share != group:
        _sum_shares(grad_k, grad_v, partial_k, partial_v)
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
    """The arguments of `_Call.of` for packed sequences."""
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


def _mask_gradient(
    grad: Tensor, call: "_Call", state: Tensor, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> None:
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


def _row_shift_gradients(call: "_Call", state: Tensor, grad_lse: Tensor | None) -> Tensor:
    """Of a number added to all of a row's scores. Summed over the keys, it would be mostly rounding.

    Were the sink shifted too, only the log-sum-exp would change.
    """
    lse = state[:, :, 0]
    grads = torch.zeros_like(lse) if grad_lse is None else grad_lse.where(lse != math.inf, 0)
    return grads if call.sinks is None else grads - _sink_gradients(call, state)


def _sink_gradients(call: "_Call", state: Tensor) -> Tensor:
    """From each row. A sink is one more column of the softmax, whose probability has a gradient of 0."""
    assert call.sinks is not None
    lse, mean_grad = state.unbind(2)
    scores = call.sinks.float()[:, None]
    if call.summary is not None:
        scores = scores - call.summary[..., -lse.shape[-1] :].view(torch.float32)
    probabilities = torch.exp2((scores * _LOG2_E).clamp(max=forward.LARGEST_SINK.value) - lse)
    return -probabilities * mean_grad


@dataclass(slots=True)
class _Call:
    """What forward and backward derive alike from the op's arguments."""

    problem: config.Problem
    arguments: dict[str, Any]
    section: int
    scale: float
    sinks: Tensor | None
    summary: Tensor | None
    segments: int | None
    """Of packed sequences; None for a dense batch."""

    @staticmethod
    def of(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        summary: Tensor | None,
        sinks: Tensor | None,
        scale: float | None,
        causal: bool,
        bottom_right: bool,
        window_left: int,
        window_right: int,
        softcap: float,
        mask_fill: float | None,
        alibi_slopes: Tensor | None,
        dropout_p: float,
        noise: Tensor | None,
        bounds: Tensor | None = None,
    ) -> "_Call":
        (_, heads, q_len, head_size), (_, kv_heads, k_len, value_size) = q.shape, v.shape
        banding = (q_len, k_len, causal, bottom_right, window_left, window_right)
        if mask is not None and summary is None:
            summary = fake.summarize_mask(mask, *banding, mask_fill)
            summarize_mask(summary, mask, *banding, mask_fill)
        summary, segments, longest_q = packed(summary), None, q_len
        if bounds is not None:
            segments, tokens = bounds.shape[1] - 1, max(q_len, k_len)
            banding = (tokens, tokens, causal, False, window_left, window_right)
            # Only a choice of tiles rests on this bound, which holds if no sequence is empty.
            longest_q = q_len - (segments - packing.OUTER_SEGMENTS - 1)
        scale = head_size**-0.5 if scale is None else scale
        card, group = card_of(q.device), heads // kv_heads
        arguments = {
            "mask": mask_argument(mask, k_len),
            "summary": strided(summary),
            "mask_fill": mask_fill,
            "slopes": strided(alibi_slopes, rank=2),
            **dropout_arguments(dropout_p, noise),
            "bounds": bounds,
            "segments": segments,
            "q_len": q_len,
            "k_len": k_len,
            **band_of(*banding)._asdict(),
            "heads": heads,
            "group": group,
            "score_scale": (softcap or scale) * _LOG2_E,
            "cap_scale": scale / softcap if softcap else None,
            "HEAD_SIZE": head_size,
            "VALUE_SIZE": value_size,
            # Where the band says it all, the two alignments share a compilation.
            "BOTTOM_RIGHT": bottom_right and (alibi_slopes is not None or bounds is not None),
            "PRECISION": dot_precision(q.dtype),
        }
        width = padded_width(max(head_size, value_size))
        problem = config.Problem(card, q.dtype, width, longest_q, mask_bytes=0 if mask is None else mask.element_size())
        section = config.heads_per_section(card, _bytes_per_head(k, v), group)
        return _Call(problem, arguments, section, scale, sinks, summary, segments)

    def count_tiles(self, length: int, tile: int) -> int:
        """As `packing.count_tiles`."""
        return ceil_div(length, tile) if self.segments is None else length // tile + self.segments

    def count_slabs(self, tiles: config.Tiles) -> tuple[int, int]:
        """Of a key, and of a value."""
        sizes = self.arguments["HEAD_SIZE"], self.arguments["VALUE_SIZE"]
        return ceil_div(sizes[0], tiles.slabs[0]), ceil_div(sizes[1], tiles.slabs[1])

    def target(self, tensor: Tensor) -> tuple[Any, ...] | None:
        return strided(tensor) if self.segments is None else packing.strided_by_token(tensor)

    def tiled(self, tiles: config.Tiles, by_query: dict[str, Tensor], by_key: dict[str, Tensor]) -> dict[str, Any]:
        """The kernel arguments that depend on the tiles."""
        tma = self.problem.card.has_tma and self.problem.dtype != torch.float32
        operands, source = (*by_query.values(), *by_key.values()), tile_source
        tma = tma and tma_can_read(*operands)
        if self.segments is not None:
            source, tma = packing.packed_source, tma and all(map(packing.has_ragged_descriptor, operands))
        of_key = min(padded_width(self.arguments["HEAD_SIZE"]), tiles.slabs[0])
        of_value = min(padded_width(self.arguments["VALUE_SIZE"]), tiles.slabs[1])
        sources = {
            name: source(tensor, rows, of_key if name in ("q", "k") else of_value, tma)
            for rows, tensors in ((tiles.queries, by_query), (tiles.keys, by_key))
            for name, tensor in tensors.items()
        }
        sizes = {"QUERIES": tiles.queries, "KEYS": tiles.keys, "PADDED_HEAD": of_key, "PADDED_VALUE": of_value}
        return dict(sources, **sizes, num_warps=tiles.warps, num_stages=tiles.stages)


def mask_argument(mask: Tensor | None, k_len: int) -> tuple[Any, ...] | None:
    argument = strided(mask)
    return argument and (*argument, k_len)


def head_widths(head_size: int, value_size: int) -> dict[str, int]:
    return {
        "HEAD_SIZE": head_size,
        "VALUE_SIZE": value_size,
        "PADDED_HEAD": padded_width(head_size),
        "PADDED_VALUE": padded_width(value_size),
    }


def padded_width(head_size: int) -> int:
    return power_of_two_above(head_size, least=16)


def _bytes_per_head(*tensors: Tensor) -> int:
    return sum(tensor.shape[2] * tensor.shape[3] * tensor.element_size() for tensor in tensors)
