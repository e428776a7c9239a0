"""The compressor in plain torch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.common.products import unrounded_linear
from opweld.fake_impls.compressor import entry_rows, given_state
from opweld.fake_impls.paging import MAX_POSITIONS, capacity_of


class _Spans(NamedTuple):
    """For each sequence, its first token in this call, that token's position, and the position past its last."""

    first_token: Tensor
    start: Tensor
    end: Tensor


def compressor(x: Tensor, wkv: Tensor, wgate: Tensor, *rest: Any, **named: Any) -> Tensor:
    return from_projections(x, unrounded_linear(x, wkv), unrounded_linear(x, wgate), *rest, **named)


def from_projections(
    x: Tensor,
    all_values: Tensor,
    all_gates: Tensor,
    state_cache: Tensor | None,
    ape: Tensor,
    norm_weight: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    state_block_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    start_pos: Tensor | None = None,
    rope_head_dim: int = 64,
    cmp_ratio: int = 4,
    coff: int = 1,
    norm_eps: float = 1e-6,
) -> Tensor:
    """They have a row for each token. A model that trains, or has adapters on these layers, is traced through this."""
    shape, size = entry_rows(x, cu_seqlens, cmp_ratio), len(norm_weight)
    if 0 in shape:
        return x.new_zeros(*shape, size)
    spans, state_cache = _spans_of(x, cu_seqlens, seqused, start_pos), given_state(state_cache)
    ape = ape.to(all_gates.dtype)
    sequence, entry, is_emitted = _entries_of(shape, spans, cmp_ratio)

    slot = torch.arange(coff * cmp_ratio, device=x.device)
    sequence, position, half = sequence[:, None], (entry[:, None] + 1 - coff) * cmp_ratio + slot, slot // cmp_ratio
    token = (position + (spans.first_token - spans.start)[sequence]).clamp(0, len(all_values) - 1)
    values = all_values.unflatten(1, (coff, size))[token, half]
    gates = all_gates.unflatten(1, (coff, size))[token, half] + ape.unflatten(1, (coff, size))[slot % cmp_ratio, half]
    is_known = is_new = position >= spans.start[sequence]
    if state_cache is not None and len(state_cache):
        page, row, exists = _locate(state_cache, state_block_table, sequence, position)
        kept = state_cache.unflatten(2, (2, coff, size))
        values = torch.where(is_new[..., None], values, kept[page, row, 0, half])
        gates = torch.where(is_new[..., None], gates, kept[page, row, 1, half])
        is_known = is_new | (exists & (position >= 0))
        _update_state(state_cache, state_block_table, spans, all_values, all_gates, ape)

    p = gates.where(is_known[..., None], -torch.inf).softmax(1)
    pooled = (p * values.where(is_known[..., None], 0)).sum(1)
    normed = pooled * (pooled.square().mean(-1, keepdim=True) + norm_eps).rsqrt() * norm_weight
    plain, rotary = normed.reshape(*shape, size).split([size - rope_head_dim, rope_head_dim], -1)
    turned = torch.stack((-rotary[..., 1::2], rotary[..., 0::2]), -1).flatten(-2)
    entries = torch.cat((plain, rotary * rope_cos + turned * rope_sin), -1)
    return entries.where(is_emitted.view(*shape, 1), 0).to(x.dtype)


def _spans_of(x: Tensor, cu_seqlens: Tensor | None, seqused: Tensor | None, start_pos: Tensor | None) -> _Spans:
    if cu_seqlens is None:
        bounds = torch.arange(len(x) + 1, device=x.device) * x.shape[1]
    else:
        bounds = cu_seqlens.long().clamp(0, len(x))
    used = bounds.diff() if seqused is None else torch.minimum(bounds.diff(), seqused)
    start = torch.zeros_like(used) if start_pos is None else start_pos.long().clamp(0, MAX_POSITIONS)
    return _Spans(bounds[:-1], start, start + used.clamp(min=0))


def _entries_of(shape: tuple[int, ...], spans: _Spans, ratio: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each output row's sequence and entry, and whether this call completes that entry."""
    first, past = spans.start // ratio, spans.end // ratio
    if len(shape) == 2:
        row = torch.arange(shape[0] * shape[1], device=first.device)
        sequence, index = row // shape[1], row % shape[1]
    else:
        row, before = torch.arange(shape[0], device=first.device), (past - first).cumsum(0) - (past - first)
        sequence = torch.searchsorted(before, row, right=True) - 1
        index = row - before[sequence]
    return sequence, first[sequence] + index, index < (past - first)[sequence]


def _locate(state: Tensor, table: Tensor | None, sequence: Tensor, position: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each position's page and row, and whether that page exists."""
    row = position % state.shape[1]
    if table is None:
        return sequence.expand_as(row), row, torch.ones_like(row, dtype=torch.bool)
    page = table[sequence, position % capacity_of(state, table) // state.shape[1]].long()
    exists = (page > 0) & (page < len(state))
    return page.where(exists, 0), row, exists


def _update_state(
    state: Tensor, table: Tensor | None, spans: _Spans, values: Tensor, gates: Tensor, ape: Tensor
) -> None:
    """Where several tokens fall on one row, the last stays."""
    token = torch.arange(len(values), device=values.device)
    sequence = (token[:, None] >= spans.first_token[1:]).sum(1)  # Inductor cannot `searchsorted` a slice.
    position = token + (spans.start - spans.first_token)[sequence]
    page, row, exists = _locate(state, table, sequence, position)
    is_written = exists & (position >= spans.start[sequence]) & (position < spans.end[sequence])
    writer = token.new_full((state.shape[0] * state.shape[1],), -1)
    writer = writer.scatter_reduce(0, page * state.shape[1] + row, token.where(is_written, -1), "amax")
    writer = writer.view(state.shape[:2])
    rows = torch.cat((values[writer], gates[writer] + ape[position[writer] % len(ape)]), -1)
    state.copy_(torch.where(writer[..., None] >= 0, rows, state))
