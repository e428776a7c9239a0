"""Keys `[c @ Wk.T | rotary]` and values `c @ Wv.T` of latents `c`, and attention on the latents in their place."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import Node

from opweld.graph_passes.matching.effects import Effects, nodes_in
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline
from opweld.graph_passes.matching.patterns import along_last_axis, find
from opweld.graph_passes.matching.values import Size, dtype, hint, rank, same_sizes, shape
from opweld.graph_passes.matching.views import Permuted, unexpanded
from opweld.graph_passes.rewrites.up_projections import Heads, UpProjection


@dataclass(frozen=True)
class Expansion:
    keys: Heads
    values: Heads
    rotary: Permuted
    """[B, 1, keys, rotary size]"""
    projections: dict[Node, UpProjection]
    """By their results. Keys and values may have one between them."""

    @classmethod
    def of(cls, q: Permuted, k: Permuted, v: Permuted, effects: Effects) -> "Expansion | None":
        """The operands are [B, heads, length, size]."""
        cat = find(k.node, "cat")
        if not cat or k.order[-1] != 3 or not along_last_axis(cat) or len(parts := nodes_in(cat.input)) != 2:
            return None
        if rank(parts[0]) != 4 or rank(shared := unexpanded(parts[1])) != 4:
            return None
        own, rotary, (batch, _, length, size) = Permuted.of(parts[0], k.order), Permuted.of(shared, k.order), k.shape
        has_all_heads = all(same_sizes(operand.shape[:2], q.shape[:2]) for operand in (k, v))
        if not has_all_heads or not same_sizes(rotary.shape, (batch, 1, length, size - own.shape[3])):
            return None
        if not (keys := Heads.of(own, effects)) or not (values := Heads.of(v, effects)):
            return None
        projections = {heads.result: UpProjection.of(heads.result) for heads in (keys, values)}
        if len({each.latents for each in projections.values()}) > 1:
            raise Decline("its keys and its values come from different latents")
        return cls(keys, values, rotary, projections)

    @property
    def latents(self) -> Node:
        return self.projections[self.keys.result].latents

    @property
    def inputs(self) -> list[Node]:
        return [self.rotary.node, *(node for each in self.projections.values() for node in each.inputs)]

    @property
    def widths(self) -> list[Size]:
        """The sizes that are taken for constants."""
        return [self.rotary.shape[3], *(shape(node)[-1] for node in (self.latents, *self.projections))]

    def absorbed(self, emit: Emitter, q: Node, attend: Callable[[Node, Node, Node, Node], Node]) -> Node:
        """`attend(q_nope, q_rope, latents, rotary)` works at the latents' size, on [B, heads or 1, length, size]."""
        weights = {result: each.weight(emit, dtype(q)) for result, each in self.projections.items()}
        to_keys, to_values = (heads.matrices(emit, weights[heads.result]) for heads in (self.keys, self.values))
        rotary, tokens = self.rotary.build(emit, dtype(q)), (emit.size(q, 0), emit.size(q, 2))
        sizes = (emit.size(rotary, 0), 1, emit.size(rotary, 2), hint(shape(self.latents)[-1]))
        latents = emit("reshape", emit.cast(self.latents, dtype(q)), sizes)

        def project(x: Node, matrices: Node) -> Node:
            """Each head times its own matrix."""
            product = emit(torch.bmm, emit("flatten", emit("transpose", x, 0, 1), 1, 2), matrices)
            return emit("transpose", emit("unflatten", product, 1, tokens), 0, 1)

        cut = self.keys.size
        q_nope, q_rope = (emit(operator.getitem, q, (..., part)) for part in (slice(cut), slice(cut, None)))
        out = attend(project(q_nope, to_keys), q_rope, latents, rotary)
        return project(out, emit("transpose", to_values, 1, 2))
