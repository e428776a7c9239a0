"""The table of cases: one entry for each op that users call. Backward ops are reached through their gradients."""

from opweld.custom_ops.attention import cases as attention
from opweld.custom_ops.block_sparse import cases as block_sparse
from opweld.custom_ops.cache import cases as cache
from opweld.custom_ops.compressor import cases as compressor
from opweld.custom_ops.conv import cases as conv
from opweld.custom_ops.cross_entropy import cases as cross_entropy
from opweld.custom_ops.delta import cases as delta
from opweld.custom_ops.gdn_gating import cases as gdn_gating
from opweld.custom_ops.glu import cases as glu
from opweld.custom_ops.hyper import cases as hyper
from opweld.custom_ops.indexer import cases as indexer
from opweld.custom_ops.linear import cases as linear
from opweld.custom_ops.marlin import cases as marlin
from opweld.custom_ops.moe import cases as moe
from opweld.custom_ops.norm import cases as norm
from opweld.custom_ops.quantized import cases as quantized
from opweld.custom_ops.rope import cases as rope
from opweld.custom_ops.runtime.case import OpCase
from opweld.custom_ops.sparse import cases as sparse
from opweld.custom_ops.speculation import cases as speculation
from opweld.custom_ops.typhoon import cases as typhoon

_FAMILIES = (
    *(norm, rope, glu, attention, cache, linear, moe, quantized, marlin, cross_entropy),
    *(conv, gdn_gating, delta, speculation),
    *(compressor, indexer, sparse, block_sparse, typhoon, hyper),
)
CASES: dict[str, OpCase] = {case.name: case for family in _FAMILIES for case in family.CASES}
