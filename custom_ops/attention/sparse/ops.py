"""Registration of attention over shared keys and values."""

from opweld.custom_ops.attention.sparse import fp8_reference, launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import sparse as fake

_ATTENTION = (reference.sparse_attn_sharedkv, launchers.sparse_attn_sharedkv)
_PLAN = (reference.attention_metadata, launchers.attention_metadata)

sparse_attn_sharedkv = Op(fake.sparse_attn_sharedkv, *_ATTENTION)
kv_quant_sparse_attn_sharedkv = Op(fake.kv_quant_sparse_attn_sharedkv, *_ATTENTION)
sparse_attn_sharedkv_metadata = Op(fake.sparse_attn_sharedkv_metadata, *_PLAN)
kv_quant_sparse_attn_sharedkv_metadata = Op(fake.kv_quant_sparse_attn_sharedkv_metadata, *_PLAN)
kv_compress_epilog = Op(
    fake.kv_compress_epilog, fp8_reference.kv_compress_epilog, launchers.kv_compress_epilog, mutates=("kv_cache",)
)
mla_decode = Op(fake.mla_decode, reference.mla_decode, launchers.mla_decode)
