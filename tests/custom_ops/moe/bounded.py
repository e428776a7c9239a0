"""Layers of experts that are told how many of their pairs name an expert."""

import dataclasses

from opweld.custom_ops.cases import CASES
from opweld.custom_ops.moe.experts import ops


def pairs_in(call):
    ids = call["topk_ids"]
    return int(((ids >= 0) & (ids < len(call["w2"]))).sum())


def bounded_case(max_pairs):
    """`fused_moe`, against the reference that has no bound."""

    def op(**call):
        return ops.fused_moe_forward.overload(**call, max_pairs=max_pairs)[0]

    return dataclasses.replace(CASES["fused_moe"], op=op)
