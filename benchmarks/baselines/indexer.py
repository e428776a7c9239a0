"""Baselines for the lightning indexer. The reference would hold every head's products at once, in float32."""

from typing import Any

import torch
from torch import Tensor

from opweld.benchmarks.baselines.entrants import Lineup, as_is, under_inductor
from opweld.custom_ops.attention.indexer import reference

_CHUNK = 512


def _in_chunks(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    sparse_count: int,
    cmp_ratio: int,
    query_dequant_scale: Tensor | None = None,
    key_dequant_scale: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Products in bfloat16, which holds every code exactly, and `torch.topk`."""
    keys, q_len = key.bfloat16()[block_table].flatten(1, 3), query.shape[1]
    weights = weights if query_dequant_scale is None else weights * query_dequant_scale
    visible = (actual_seq_lengths_key[:, None] - q_len + 1 + torch.arange(q_len, device=key.device)) // cmp_ratio
    entries, chosen = torch.arange(keys.shape[1], device=key.device), []
    for queries, weight, seen in zip(*(x.split(_CHUNK, 1) for x in (query, weights, visible[..., None])), strict=True):
        scores = (torch.einsum("bshd,bnd->bshn", queries.bfloat16(), keys).relu() * weight[..., None]).sum(2)
        if key_dequant_scale is not None:
            scores = scores * key_dequant_scale[block_table].flatten(1)[:, None]
        best = scores.where(entries < seen, -torch.inf).topk(sparse_count, sorted=False).indices.sort().values
        chosen.append(best.where(best < seen, -1).int())
    return torch.cat(chosen, 1)[:, :, None]


def _topk_in_chunks(query: Tensor, key: Tensor, weights: Tensor, k: int, ends: Tensor) -> tuple[Tensor, Tensor]:
    entries, best = torch.arange(key.shape[1], device=key.device), []
    for queries, weight, seen in zip(*(x.split(_CHUNK, 1) for x in (query, weights, ends[..., None])), strict=True):
        scores = (torch.einsum("bshd,bnd->bshn", queries, key).relu() * weight[..., None]).sum(2)
        scores = scores.where(entries < seen, -torch.inf)
        indices = scores.topk(k, sorted=False).indices.sort().values
        best.append((scores.gather(2, indices), indices.int()))
    scores, indices = (torch.cat(chunks, 1) for chunks in zip(*best, strict=True))
    return scores, indices


LINEUPS: dict[str, Lineup] = {
    "indexer_topk": {"Inductor": under_inductor(_topk_in_chunks)},
    "lightning_indexer": {"Inductor": under_inductor(_in_chunks)},
    "quant_lightning_indexer": {"Inductor": under_inductor(_in_chunks)},
    "indexer_compress_epilog": {"eager": as_is(reference.indexer_compress_epilog)},
}
