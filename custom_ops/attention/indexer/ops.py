"""Registration of the lightning indexer and its quantiser. They are for inference, and have no gradients."""

from opweld.custom_ops.attention.indexer import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import indexer as fake

lightning_indexer = Op(fake.lightning_indexer, reference.lightning_indexer, launchers.lightning_indexer)
indexer_topk = Op(fake.indexer_topk, reference.indexer_topk, launchers.indexer_topk)
quant_lightning_indexer = Op(
    fake.quant_lightning_indexer, reference.quant_lightning_indexer, launchers.quant_lightning_indexer
)
quant_lightning_indexer_metadata = Op(
    fake.quant_lightning_indexer_metadata,
    reference.quant_lightning_indexer_metadata,
    launchers.quant_lightning_indexer_metadata,
)
indexer_quantize = Op(fake.indexer_quantize, reference.indexer_quantize, launchers.indexer_quantize)
indexer_compress_epilog = Op(
    fake.indexer_compress_epilog,
    reference.indexer_compress_epilog,
    launchers.indexer_compress_epilog,
    mutates=("key", "key_dequant_scale"),
)
