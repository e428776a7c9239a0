"""Baselines for block-sparse attention. The dense kernel keeps every block, so its result differs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from opweld.benchmarks.baselines.entrants import OURS, Lineup, OnOwnInputs, as_is, first_output, under_inductor
from opweld.custom_ops.attention.block_sparse import reference
from opweld.custom_ops.runtime.case import Arguments
from opweld.fake_impls.block_sparse import block_sizes, count_blocks


def _dense(query: Tensor, key: Tensor, value: Tensor, scale_value: float, **_: Any) -> Tensor:
    return torch.ops.opweld.flash_attention(query, key, value, scale=scale_value)[0]


def _for_flex(arguments: Arguments) -> Arguments:
    """Every kept block is listed as full, which spares FlexAttention all masking."""
    lengths, shape = (arguments["query"].shape[2], arguments["key"].shape[2]), block_sizes(arguments["block_shape"])
    kept = reference.kept_blocks(arguments["sabi"], count_blocks(*lengths, shape)[1]).int()
    counts, blocks = kept.sum(-1).int(), kept.argsort(dim=-1, descending=True, stable=True).int()
    no_partial_blocks = (torch.zeros_like(counts), torch.zeros_like(blocks))
    mask = BlockMask.from_kv_blocks(*no_partial_blocks, counts, blocks, BLOCK_SIZE=shape, seq_lengths=lengths)
    operands = {name: arguments[name] for name in ("query", "key", "value")}
    return operands | {"block_mask": mask, "scale": arguments["scale_value"]}


_LINEAR_MEMORY: Lineup = {
    OURS: as_is(first_output(torch.ops.opweld.blitz_sparse_attention)),
    "dense": as_is(_dense),
    "FlexAttention": OnOwnInputs(_for_flex, under_inductor(flex_attention)),
}
_INDUCTOR = under_inductor(first_output(reference.blitz_sparse_attention))

LINEUPS: dict[str, Lineup] = {
    "blitz_sparse_attention": _LINEAR_MEMORY,
    "blitz_sparse_attention:7680-128x128": _LINEAR_MEMORY | {"Inductor": _INDUCTOR},
}
