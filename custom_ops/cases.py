"""The table of cases: one entry for each op that users call. Backward ops are reached through their gradients."""

from opweld.custom_ops.attention import cases as attention
from opweld.custom_ops.cache import cases as cache
from opweld.custom_ops.glu import cases as glu
from opweld.custom_ops.linear import cases as linear
from opweld.custom_ops.marlin import cases as marlin
from opweld.custom_ops.moe import cases as moe
from opweld.custom_ops.norm import cases as norm
from opweld.custom_ops.quantized import cases as quantized
from opweld.custom_ops.rope import cases as rope
from opweld.custom_ops.runtime.case import OpCase

_FAMILIES = (norm, rope, glu, attention, cache, linear, moe, quantized, marlin)
CASES: dict[str, OpCase] = {case.name: case for family in _FAMILIES for case in family.CASES}
