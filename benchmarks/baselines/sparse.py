"""Baselines for attention over shared keys and values."""

from typing import Any

from torch import Tensor

from opweld.benchmarks.baselines.entrants import Lineup, as_is, under_inductor
from opweld.custom_ops.attention.sparse import fp8_reference, ops, reference


def _without_a_plan(metadata: Tensor, **arguments: Any) -> Tensor:
    return ops.sparse_attn_sharedkv.overload(**arguments)


def _write_every_row(x: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    """The reference picks out the slots in range, which breaks the graph."""
    rows = fp8_reference.encode(x)
    kv_cache.flatten(0, 2)[slot_mapping, : rows.shape[1]] = rows


_RAGGED = {"without a plan": as_is(_without_a_plan), "Inductor": under_inductor(reference.sparse_attn_sharedkv)}
# Inductor would unroll the search for the size of a part.
_PLAN = {"eager": as_is(reference.attention_metadata)}

LINEUPS: dict[str, Lineup] = {
    "sparse_attn_sharedkv:ragged-r128": _RAGGED,
    "sparse_attn_sharedkv:ragged-r4": _RAGGED,
    "sparse_attn_sharedkv_metadata": _PLAN,
    "kv_quant_sparse_attn_sharedkv_metadata": _PLAN,
    "kv_compress_epilog": {"Inductor": under_inductor(_write_every_row)},
}
