"""Registration and autograd of attention over shared keys and values."""

from types import SimpleNamespace

import torch
from torch import Tensor

from opweld.custom_ops.attention.sparse import backward_launcher, fp8_reference, launchers, reference, visible_rows
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import sparse as fake

_ATTENTION = (reference.sparse_attn_sharedkv, launchers.sparse_attn_sharedkv)
_PLAN = (reference.attention_metadata, launchers.attention_metadata)

sparse_attn_sharedkv = Op(fake.sparse_attn_sharedkv, *_ATTENTION)
sparse_mla = Op(fake.sparse_mla, reference.sparse_mla, launchers.sparse_mla)
sparse_attn_backward = Op(
    fake.sparse_attn_backward, reference.sparse_attn_backward, backward_launcher.sparse_attn_backward
)
kv_quant_sparse_attn_sharedkv = Op(fake.kv_quant_sparse_attn_sharedkv, *_ATTENTION)
sparse_attn_sharedkv_metadata = Op(fake.sparse_attn_sharedkv_metadata, *_PLAN)
kv_quant_sparse_attn_sharedkv_metadata = Op(fake.kv_quant_sparse_attn_sharedkv_metadata, *_PLAN)
kv_compress_epilog = Op(
    fake.kv_compress_epilog, fp8_reference.kv_compress_epilog, launchers.kv_compress_epilog, mutates=("kv_cache",)
)
mla_decode = Op(fake.mla_decode, reference.mla_decode, launchers.mla_decode)

_PLACES = ("ori_kv", "cmp_kv", "cmp_sparse_indices", "ori_block_table", "cmp_block_table", "cu_seqlens_q", "seqused_kv")


@sparse_attn_sharedkv.gradient(saves=("q", *_PLACES, "sinks", "ori_mask", "cmp_counts"))
def _sparse_attn_sharedkv_gradient(call: SimpleNamespace, grad_out: Tensor) -> dict[str, Tensor]:
    q, names = call.q.flatten(0, -3), (*_PLACES, "cmp_ratio", "ori_win_left", "ori_mask", "cmp_counts")
    parts = visible_rows.window_and_entries(q.shape[0], *(getattr(call, name) for name in names))
    pools = [part.cache.flatten(0, 2) for part in parts]
    slots = torch.cat([part.slots(first) for part, first in zip(parts, (0, pools[0].shape[0]), strict=False)], 1)
    scale = q.shape[-1] ** -0.5 if call.softmax_scale is None else call.softmax_scale
    dq, dkv, dsinks = sparse_attn_backward(grad_out.flatten(0, -3), q, torch.cat(pools), slots, call.sinks, scale)
    by_cache = zip(("ori_kv", "cmp_kv"), parts, dkv.split([pool.shape[0] for pool in pools]), strict=False)
    return {"q": dq.view(call.q.shape), "sinks": dsinks} | {
        name: x.view(part.cache.shape) for name, part, x in by_cache
    }


@sparse_mla.gradient(saves=("q_nope", "q_rope", "kv_cache", "pe_cache", "indices", "block_table"))
def _sparse_mla_gradient(call: SimpleNamespace, grad_out: Tensor) -> dict[str, Tensor]:
    q, kv = torch.cat((call.q_nope, call.q_rope), 3), torch.cat((call.kv_cache, call.pe_cache), 3)
    slots = visible_rows.listed(kv, call.block_table, call.indices).slots()
    operands = (grad_out.flatten(0, 1), q.flatten(0, 1), kv.flatten(0, 2))
    dq, dkv, _ = sparse_attn_backward(*operands, slots, None, call.softmax_scale)
    sizes = [call.q_nope.shape[3], call.q_rope.shape[3]]
    grads = (*dq.view(q.shape).split(sizes, 3), *dkv.view(kv.shape).split(sizes, 3))
    return dict(zip(("q_nope", "q_rope", "kv_cache", "pe_cache"), grads, strict=True))
