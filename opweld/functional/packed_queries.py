"""Packed queries over a paged cache. `cache_attention` takes a batch, so the queries are padded to make one."""

from typing import Any

import torch
from torch import Tensor

from opweld.functional.kv_cache import cache_attention


def attend_to_pages(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    longest: int,
    lengths: Tensor | None,
    block_table: Tensor,
    q_rope: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`cache_attention` with q, q_rope and the results laid out as those of `varlen_attention`.

    A sequence of more than `longest` queries cannot be computed, and comes out as NaN. As in `varlen_attention`, tokens
    outside every sequence see nothing.
    """
    (heads, tokens, _), sequences = q.shape, cu_seqlens_q.shape[0] - 1
    if tokens == 0 or sequences == 0:
        lse = q.new_full((heads, tokens), -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
        return q.new_zeros(tokens, heads, v_cache.shape[3]).transpose(0, 1), lse

    longest = max(min(longest, tokens), 1)
    bounds = cu_seqlens_q.clamp(0, tokens)
    starts, counts = bounds[:-1], bounds.diff()
    sources = (starts[:, None] + torch.arange(longest, device=q.device)).clamp(max=tokens - 1)

    def padded(x: Tensor) -> Tensor:
        return x.transpose(0, 1)[sources].transpose(1, 2)

    padded_rope = None if q_rope is None else padded(q_rope)
    out, lse = cache_attention(
        padded(q), k_cache, v_cache, lengths, block_table, q_lengths=counts, q_rope=padded_rope, **options
    )

    positions = torch.arange(tokens, dtype=bounds.dtype, device=q.device)
    owners = (torch.searchsorted(bounds, positions, right=True) - 1).clamp(0, sequences - 1)
    rows, owners_counts = positions - starts[owners], counts[owners]
    outside = (rows < 0) | (rows >= owners_counts)
    cut_short, rows = ~outside & (owners_counts > longest), rows.clamp(0, longest - 1)
    out = out[owners, :, rows].masked_fill(outside[:, None, None], 0).masked_fill(cut_short[:, None, None], torch.nan)
    lse = lse[owners, :, rows].masked_fill(outside[:, None], -torch.inf).masked_fill(cut_short[:, None], torch.nan)
    return out.transpose(0, 1), lse.T
