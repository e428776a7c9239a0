"""A lookup in a table that is being trained. The gain is all in backward, which writes each row just once."""

from functools import partial

import torch
from torch.fx import Node

from opweld.fake_impls.embedding import MAX_ROWS
from opweld.graph_passes import policy
from opweld.graph_passes.compat.torch_internals import is_sharded
from opweld.graph_passes.matching.calls import parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import dtype, hint, is_float, rank, scalar, shape, tensor
from opweld.graph_passes.rewrites.range_check import assert_in_range


def _match(anchor: Node, effects: Effects) -> Match | None:
    lookup = parse(anchor)
    # `torch.embedding` takes the table first.
    if not lookup or not is_float(lookup["weight"]) or not tensor(anchor).requires_grad or is_sharded(tensor(anchor)):
        return None
    indices, table, padding = lookup.input, lookup["weight"], lookup["padding_idx"]
    if lookup["max_norm"] is not None or lookup["sparse"]:
        raise Decline("it has max_norm, or a sparse gradient")
    if padding is not None and not isinstance(padding := scalar(padding), int):
        raise Decline("its padding_idx is not a constant")
    if rank(table) != 2 or (rows := hint(shape(table)[0])) > MAX_ROWS:
        raise Decline(f"its table is no matrix of up to {MAX_ROWS:,} rows")

    def build(emit: Emitter) -> list[Node]:
        assert_in_range(emit, indices, emit.size(table, 0), "an index of embedding")
        return [emit(torch.ops.opweld.embedding.default, indices, table, padding, bool(lookup["scale_grad_by_freq"]))]

    profit = partial(policy.embedding, elements=rows * hint(shape(table)[1]))
    return Match([anchor], [indices, table], build, dtype(table), features=(), profit=profit)


REWRITE = Rewrite("embedding", {"embedding"}, _match)
