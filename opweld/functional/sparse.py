"""DeepSeek-V4's ops, latent attention and block-sparse attention."""

from opweld.fake_impls import block_sparse, hyper_connections, indexer, sparse, typhoon
from opweld.fake_impls.compressor import compressor_forward
from opweld.functional.wrapping import wrap_op

compressor = wrap_op(compressor_forward, "compressor")
lightning_indexer = wrap_op(indexer.lightning_indexer)
indexer_topk = wrap_op(indexer.indexer_topk)
quant_lightning_indexer = wrap_op(indexer.quant_lightning_indexer)
quant_lightning_indexer_metadata = wrap_op(indexer.quant_lightning_indexer_metadata)
indexer_quantize = wrap_op(indexer.indexer_quantize)
indexer_compress_epilog = wrap_op(indexer.indexer_compress_epilog)
sparse_attn_sharedkv = wrap_op(sparse.sparse_attn_sharedkv)
sparse_attn_sharedkv_metadata = wrap_op(sparse.sparse_attn_sharedkv_metadata)
sparse_mla = wrap_op(sparse.sparse_mla)
kv_quant_sparse_attn_sharedkv = wrap_op(sparse.kv_quant_sparse_attn_sharedkv)
kv_quant_sparse_attn_sharedkv_metadata = wrap_op(sparse.kv_quant_sparse_attn_sharedkv_metadata)
kv_compress_epilog = wrap_op(sparse.kv_compress_epilog)
mla_decode = wrap_op(sparse.mla_decode)
typhoon_mla = wrap_op(typhoon.typhoon_mla)
paged_mla = wrap_op(typhoon.paged_mla)
blitz_sparse_attention = wrap_op(block_sparse.blitz_sparse_attention)
hyper_connection = wrap_op(hyper_connections.hyper_connection)
hyper_head = wrap_op(hyper_connections.hyper_head)
hyper_mix = wrap_op(hyper_connections.hyper_mix)
