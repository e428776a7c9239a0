"""What it takes to write an op, and a rewrite that swaps it in. `opweld.register_rewrite` adds the rewrite."""

from opweld.custom_ops.runtime.launch import launch
from opweld.custom_ops.runtime.registration import Op
from opweld.graph_passes.matching.calls import register_call
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import either_order, find, number, source
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, is_float, shape

__all__ = [
    "Decline",
    "Match",
    "Op",
    "Rewrite",
    "dtype",
    "either_order",
    "find",
    "is_float",
    "launch",
    "number",
    "register_call",
    "shape",
    "source",
]
