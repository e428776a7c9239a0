"""MLA after a shared prefix in plain torch. It uses the expanded prefix whenever there is one."""

import torch
from torch import Tensor

from opweld.custom_ops.attention.block_sparse.reference import masked_attention
from opweld.custom_ops.attention.kv_cache.reference import merge_attention_states, paged_attention
from opweld.custom_ops.attention.sparse.reference import mla_decode


def typhoon_mla(
    q: Tensor,
    naive_k_cache: Tensor | None,
    naive_v_cache: Tensor | None,
    absorb_kv_cache: Tensor,
    absorb_pe_cache: Tensor,
    wkv_b1: Tensor,
    wkv_b2: Tensor,
    kv_seqlens: Tensor,
    softmax_scale: float,
    block_table: Tensor | None = None,
    prefix_kv_cache: Tensor | None = None,
    prefix_pe_cache: Tensor | None = None,
) -> Tensor:
    if naive_k_cache is None or naive_v_cache is None:
        assert prefix_kv_cache is not None and prefix_pe_cache is not None
        naive_k_cache, naive_v_cache = expand_prefix(prefix_kv_cache, prefix_pe_cache, wkv_b1, wkv_b2)
    present = torch.arange(naive_k_cache.shape[0], device=q.device) < kv_seqlens[0]
    keys, values = naive_k_cache.transpose(0, 1), naive_v_cache.transpose(0, 1).where(present[:, None], 0)
    shared, shared_lse = masked_attention(q.transpose(0, 1), keys, values, present, softmax_scale)

    plain_size = wkv_b1.shape[1]
    absorbed, q_rope = torch.einsum("bhd,hdc->bhc", q[..., :plain_size], wkv_b1), q[..., plain_size:]
    own, own_lse = mla_decode(
        absorbed, q_rope, absorb_kv_cache, absorb_pe_cache, softmax_scale, kv_seqlens[1:], block_table
    )
    own = torch.einsum("bhc,hdc->bhd", own, wkv_b2)
    return merge_attention_states(shared.transpose(0, 1), shared_lse.T, own, own_lse)[0]


def paged_mla(
    q: Tensor,
    kv_cache: Tensor,
    pe_cache: Tensor,
    wkv_b1: Tensor,
    wkv_b2: Tensor,
    cu_seqlens_q: Tensor,
    lengths: Tensor,
    pages: Tensor,
    page_offsets: Tensor,
    softmax_scale: float,
    max_expanded: int = 0,
    min_expanded_queries: int = 192,
    prefix_pages: int = 0,
) -> Tensor:
    """It expands nothing."""
    plain_size = wkv_b1.shape[1]
    absorbed = torch.cat((torch.einsum("thd,hdc->thc", q[..., :plain_size], wkv_b1), q[..., plain_size:]), -1)
    # A copy of the whole cache would take far longer than the step.
    homes, places = pages.unique(return_inverse=True)
    exists = (homes >= 0) & (homes < len(kv_cache))
    latents, places = kv_cache[homes[exists]], (exists.cumsum(0) - 1).where(exists, -1)[places]
    keys = torch.cat((latents, pe_cache[homes[exists]]), -1)
    out = paged_attention(absorbed, keys, latents, cu_seqlens_q, lengths, places, page_offsets, scale=softmax_scale)
    return torch.einsum("thc,hdc->thd", out, wkv_b2)


def expand_prefix(latent: Tensor, pe: Tensor, wkv_b1: Tensor, wkv_b2: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's keys and values, [tokens, heads, D]."""
    keys, values = (torch.einsum("tc,hdc->thd", latent, weight) for weight in (wkv_b1, wkv_b2))
    return torch.cat((keys, pe[:, None].expand(-1, keys.shape[1], -1)), -1), values.contiguous()
