"""An attention layer of DeepSeek-V4 on the compressor, the lightning indexer and sparse attention."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.attention.compressor.reference import from_projections
from opweld.hf.deepseek_v4 import obstacles
from opweld.hf.deepseek_v4.cache import CompressedCache, CompressedLayer
from opweld.hf.deepseek_v4.reach import Reach

Tables = tuple[Tensor, Tensor]
_HEAD_AXIS = 2


def attend(
    layer: Any, x: Tensor, tables: Tables, position_ids: Tensor, reach: Reach, rotate: Callable[..., Tensor]
) -> Tensor:
    """Projections, norms and `rotate` stay the model's own, for the rewrites to fuse where that pays."""
    cos, sin = tables
    heads = (*x.shape[:2], -1, layer.head_dim)
    latent = layer.q_a_norm(layer.q_a_proj(x))
    q = rotate(layer.q_b_norm(layer.q_b_proj(latent).view(heads)), cos, sin, _HEAD_AXIS)
    keys = rotate(layer.kv_norm(layer.kv_proj(x)).view(heads), cos, sin, _HEAD_AXIS).to(q.dtype)
    kept = reach.cache.layers[layer.layer_idx] if isinstance(reach.cache, CompressedCache) else None
    if kept is not None:
        keys = kept.with_window(keys)

    entries = chosen = counts = None
    if (compressor := layer.compressor) is not None:
        ratio, indexer = compressor.compress_rate, getattr(compressor, "indexer", None)
        tokens = _to_compress(x.to(q.dtype), reach, ratio)
        entries = _compress(compressor, "compressor", tokens, reach, kept)
        counts = (reach.seen if indexer is None else reach.seen_by_indexer) // ratio
        if indexer is not None:
            with torch.no_grad():
                index_tables = indexer.rotary_emb(x, position_ids=position_ids, layer_type="compress")
                queries = indexer.q_b_proj(latent).view(*x.shape[:2], -1, indexer.head_dim)
                chosen = torch.ops.opweld.lightning_indexer(
                    rotate(queries, *index_tables, _HEAD_AXIS),
                    _compress(indexer, "indexer", tokens, reach, kept),
                    _head_weights(indexer.scorer, x),
                    sparse_count=indexer.index_topk,
                    cmp_ratio=ratio,
                    cmp_counts=counts,
                )

    out = torch.ops.opweld.sparse_attn_sharedkv(
        q,
        keys,
        entries,
        chosen,
        sinks=layer.sinks,
        softmax_scale=layer.scaling,
        ori_win_left=reach.window - 1,
        ori_mask=reach.window_mask,
        cmp_counts=counts,
    )
    # The values are the keys, and so came rotated.
    groups = rotate(out, cos, -sin, _HEAD_AXIS).reshape(*x.shape[:2], layer.config.o_groups, -1)
    return layer.o_b_proj(layer.o_a_proj(groups).flatten(2))


def _to_compress(x: Tensor, reach: Reach, ratio: int) -> Tensor:
    if reach.order is not None:
        x = x.gather(1, reach.order[..., None].expand_as(x))
    # With room for two entries or more, a short prompt needs no graph of its own.
    return F.pad(x, (0, 0, 0, ratio)) if x.shape[1] > 1 else x


def _compress(compressor: Any, name: str, tokens: Tensor, reach: Reach, kept: CompressedLayer | None) -> Tensor:
    """All entries so far, as [B, rows, 1, D]."""
    ratio, width = compressor.position_bias.shape
    windows, rotary = width // compressor.head_dim, 2 * len(compressor.rotary_emb.compress_inv_freq)
    rows = torch.arange((tokens.shape[1] + ratio - 1) // ratio, device=tokens.device)
    numbers = reach.compressed_before[:, None] // ratio + rows
    cos, sin = compressor.rotary_emb(tokens, position_ids=numbers * ratio, layer_type="compress")
    if cos.shape[-1] < rotary:  # older releases give an angle for each pair
        cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    layers = (compressor.kv_proj, compressor.gate_proj)
    if obstacles.suits_the_op(compressor, tokens):
        compress: Callable[..., Tensor] = torch.ops.opweld.compressor
        kv, gate = (layer.weight.to(tokens.dtype) for layer in layers)
    else:
        compress = from_projections
        kv, gate = (layer(tokens).flatten(0, 1).float() for layer in layers)
    entries = compress(
        tokens,
        kv,
        gate,
        None if kept is None else kept.state(name, tokens, windows * ratio, 2 * width),
        compressor.position_bias,
        compressor.kv_norm.weight,
        sin,
        cos,
        seqused=reach.compressed_now,
        start_pos=None if kept is None else reach.compressed_before,
        rope_head_dim=rotary,
        cmp_ratio=ratio,
        coff=windows,
        norm_eps=compressor.kv_norm.variance_epsilon,
    )
    return (entries if kept is None else kept.with_entries(name, entries, numbers, ratio)).unsqueeze(_HEAD_AXIS)


def _head_weights(scorer: Any, x: Tensor) -> Tensor:
    return scorer.weights_proj(x).float() * (scorer.weights_scaling * scorer.softmax_scale)
