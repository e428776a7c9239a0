"""Registration of block-sparse attention. It is for inference, and has no gradient."""

from opweld.custom_ops.attention.block_sparse import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import block_sparse as fake

blitz_sparse_attention = Op(
    fake.blitz_sparse_attention, reference.blitz_sparse_attention, launchers.blitz_sparse_attention
)
