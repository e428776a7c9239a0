"""Which rows of a cache each query sees, in plain torch. Backward is traced through this, so it fixes no size."""

from typing import NamedTuple

import torch
from torch import Tensor

from opweld.custom_ops.attention.sparse.plan_reference import locate_tokens
from opweld.fake_impls.paging import capacity_of


class Rows(NamedTuple):
    """For each query, its sequence as a column, some rows of that sequence, and which of them it asks for."""

    cache: Tensor
    table: Tensor | None
    sequences: Tensor
    rows: Tensor
    wanted: Tensor

    def slots(self, first: int = 0) -> Tensor:
        """Their numbers among all the cache's rows, counted from `first`, or -1 for those that are not seen."""
        (num_pages, page_size), capacity = self.cache.shape[:2], capacity_of(self.cache, self.table)
        if num_pages == 0 or capacity == 0:
            return torch.full_like(self.rows, -1, dtype=torch.int32)
        present = self.wanted & (self.rows >= 0) & (self.rows < capacity)
        pages, rows = self.sequences, self.rows * present
        if self.table is not None:
            pages, rows = self.table[self.sequences, rows // page_size], rows % page_size
            present = present & (pages >= 0) & (pages < num_pages)
        return torch.where(present, first + pages * page_size + rows, -1).int()


def window_and_entries(
    num_tokens: int,
    ori_kv: Tensor,
    cmp_kv: Tensor | None,
    indices: Tensor | None,
    ori_table: Tensor | None,
    cmp_table: Tensor | None,
    cu_seqlens: Tensor | None,
    lengths: Tensor | None,
    ratio: int,
    window_left: int,
    mask: Tensor | None,
    counts: Tensor | None,
) -> list[Rows]:
    """Those of `sparse_attn_sharedkv`."""
    capacity, device = capacity_of(ori_kv, ori_table), ori_kv.device
    if lengths is None:
        lengths = torch.full((ori_kv if ori_table is None else ori_table).shape[:1], capacity, device=device)
    sequences, positions = (x[:, None] for x in locate_tokens(num_tokens, lengths, cu_seqlens))
    width = window_left + 1 if mask is not None else torch.sym_min(window_left + 1, capacity)
    rows = (positions - window_left).clamp(min=0) + torch.arange(width, device=device)
    wanted = rows <= positions
    if mask is not None:
        wanted = wanted & mask.flatten(0, -2).gather(1, (rows - positions).clamp(max=0) + window_left)
    window = Rows(ori_kv, ori_table, sequences, rows, wanted)
    if cmp_kv is None:
        return [window]
    counts = (positions + 1) // ratio if counts is None else counts.reshape(-1, 1)
    if indices is None:
        entries = torch.arange(capacity_of(cmp_kv, cmp_table), device=device).expand(num_tokens, -1)
    else:
        entries = indices.flatten(0, -2).long()
    return [window, Rows(cmp_kv, cmp_table, sequences, entries, (entries < counts) & (positions >= 0))]


def listed(cache: Tensor, table: Tensor | None, indices: Tensor) -> Rows:
    """Those of `sparse_mla`."""
    sequences = torch.arange(indices.shape[0], device=indices.device)[:, None].expand(indices.shape[:2])
    rows = indices.flatten(0, 2).long()
    return Rows(cache, table, sequences.reshape(-1, 1), rows, rows >= 0)
