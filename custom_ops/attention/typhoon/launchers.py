"""The steps of MLA after a shared prefix, in its two forms."""

import torch
from torch import Tensor

from opweld.custom_ops.attention.flash.call import padded_width, uses_tma
from opweld.custom_ops.attention.kv_cache.config import num_splits_for
from opweld.custom_ops.attention.kv_cache.launchers import combine_splits, merge_attention_states, split_kv_results
from opweld.custom_ops.attention.sparse.ops import mla_decode
from opweld.custom_ops.attention.typhoon import config, prefix
from opweld.custom_ops.common.numerics import LOG2_E
from opweld.custom_ops.common.tiles import tile_source
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, launch, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty

Part = tuple[Tensor, Tensor]
"""Attention over some of the keys: [B, heads, D] and its log-sum-exp."""


def typhoon_mla(
    out: Tensor,
    q: Tensor,
    naive_k_cache: Tensor | None,
    naive_v_cache: Tensor | None,
    absorb_kv_cache: Tensor,
    absorb_pe_cache: Tensor,
    wkv_b1: Tensor,
    wkv_b2: Tensor,
    kv_seqlens: Tensor,
    softmax_scale: float,
    block_table: Tensor | None,
    prefix_kv_cache: Tensor | None,
    prefix_pe_cache: Tensor | None,
) -> None:
    if out.numel() == 0:
        return
    (batch, heads, _), (_, plain_size, latent_size) = q.shape, wkv_b1.shape
    absorbed = project(empty(q, (batch, heads, latent_size)), q[..., :plain_size], wkv_b1)
    queries = (absorbed, q[..., plain_size:])
    own, own_lse = mla_decode(*queries, absorb_kv_cache, absorb_pe_cache, softmax_scale, kv_seqlens[1:], block_table)

    latent = [x[None, :, None].expand(batch, -1, -1, -1) for x in (prefix_kv_cache, prefix_pe_cache) if x is not None]
    if naive_k_cache is None or naive_v_cache is None or (latent and config.prefers_latent(batch)):
        shared = mla_decode(*queries, *latent, softmax_scale, kv_seqlens[:1].expand(batch))
        project(out, merge(empty(own), shared, (own, own_lse)), wkv_b2.mT)
    else:
        shared = attend_to_prefix(q, naive_k_cache, naive_v_cache, kv_seqlens, softmax_scale)
        merge(out, shared, (project(empty(out), own, wkv_b2.mT), own_lse))


def project(out: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """Each head of [B, heads, D] times its own matrix."""
    torch.bmm(x.transpose(0, 1), weights, out=out.transpose(0, 1))
    return out


def merge(out: Tensor, first: Part, second: Part) -> Tensor:
    merge_attention_states((out[None], empty(first[1])[None]), *(x[None] for x in (*first, *second)))
    return out


def attend_to_prefix(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, scale: float) -> Part:
    (batch, heads, head_size), (capacity, _, value_size), gpu = q.shape, v.shape, device_info(q.device)
    out, lse = empty(q, (batch, heads, value_size)), empty(q, (heads, batch), torch.float32)
    # The kernel scales a row's maximum rather than the row, so the sign goes to the queries.
    q, k, v, target = (x.transpose(0, 1)[None] for x in (-q if scale < 0 else q, k, v, out))
    tiles = config.prefix_tiles(gpu, q.dtype, batch, head_size, value_size)
    programs = heads * ceil_div(batch, tiles.block_m)
    num_splits = num_splits_for(gpu, tiles, programs, capacity)
    (front, back), padded_value = config.key_widths(head_size), padded_width(value_size)
    tma = uses_tma(gpu, q, k, v)
    results = split_kv_results(target, lse, num_splits)
    launch(
        prefix.attend_to_prefix,
        programs * num_splits,
        q.device,
        q_front=tile_source(q, tiles.block_m, front, tma),
        q_back=tile_source(q, tiles.block_m, back, tma),
        k_front=tile_source(k, tiles.block_n, front, tma),
        k_back=tile_source(k, tiles.block_n, back, tma),
        v=tile_source(v, tiles.block_n, padded_value, tma),
        lengths=strided(lengths),
        batch=batch,
        capacity=capacity,
        score_scale=abs(scale) * LOG2_E.value,
        HEAD_SIZE=head_size,
        VALUE_SIZE=value_size,
        FRONT=front,
        BACK=back,
        VALUE_SIZE_PADDED=padded_value,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        PRECISION=dot_precision(q.dtype),
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        maxnreg=tiles.maxnreg,
        **results,
    )
    combine_splits(results, target, None)
    return out, lse.T
