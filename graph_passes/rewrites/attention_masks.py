"""Turns the masking steps of an attention site into the op's one mask."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline
from opweld.graph_passes.matching.patterns import find
from opweld.graph_passes.matching.values import Size, dtype, hint, rank, same, shape
from opweld.graph_passes.matching.views import unexpanded


@dataclass(frozen=True)
class Mask:
    """Adds `node * scale` to the scores. Or, given a `fill`, puts that wherever `node` is not `keeps`."""

    node: Node
    folded: bool  # whether it applies to 3-D scores
    scale: float = 1.0
    rounding: torch.dtype | None = None
    fill: float | None = None
    keeps: bool = True

    @classmethod
    def additive(cls, node: Node, scores: Node, rounding: torch.dtype | None = None) -> "Mask":
        return cls(unexpanded(node), rank(scores) == 3, rounding=rounding)

    @classmethod
    def boolean(cls, node: Node, scores: Node, *, keeps: bool, fill: float = -math.inf) -> "Mask":
        node = unexpanded(node)
        while (negation := find(node, "invert", "logical_not")) and dtype(negation.input) == torch.bool:
            node, keeps = unexpanded(negation.input), not keeps
        return cls(node, rank(scores) == 3, fill=fill, keeps=keeps)

    def scaled(self, factor: float) -> "Mask":
        if self.fill is None:
            return replace(self, scale=factor)
        return replace(self, fill=as_stored(self.fill * factor, torch.float32))


def as_stored(fill: float, to: torch.dtype) -> float:
    """-1e9, say, is -inf in float16."""
    return float(torch.tensor(fill, dtype=torch.float64).to(to)) if math.isfinite(fill) else fill


def check_masks(masks: list[Mask]) -> None:
    fills = {mask.fill for mask in masks}
    # The op takes a huge negative fill out of a row's log-sum-exp. A positive one would absorb that, or overflow.
    if any(fill is not None and not fill <= 0 for fill in fills):
        raise Decline("it fills masked scores with a positive value or NaN")
    # A row that is masked throughout shows the differences between finite fills, so they cannot be merged.
    if len(fills) > 1 and fills != {None, -math.inf}:
        raise Decline("it combines a finite fill value with another mask")


def split_heads(emit: Emitter, node: Node, folded_heads: Size) -> Node:
    """A 4-D view of a tensor whose first axis, if it has three, is batch * heads or broadcasts over that."""
    if rank(node) != 3 or same(shape(node)[0], 1):
        return emit.pad_rank(node, 4)
    return emit("unflatten", node, 0, (-1, hint(folded_heads)))


def merge(emit: Emitter, masks: list[Mask], folded_heads: Size) -> tuple[Node, float | None]:
    """The op's `mask` and `mask_fill`."""
    biases: list[Node] = []
    keeps: list[Node] = []
    for mask in masks:
        node = split_heads(emit, mask.node, folded_heads) if mask.folded else emit.pad_rank(mask.node, 4)
        if mask.fill is not None:
            keeps.append(node if mask.keeps else emit("logical_not", node))
            continue
        node = emit.cast(node, mask.rounding or dtype(node))
        if mask.scale != 1 or biases:  # arithmetic on a bias must not round it
            node = emit.cast(node, torch.float32)
        biases.append(node if mask.scale == 1 else emit("mul", node, mask.scale))

    keep = functools.reduce(functools.partial(emit, "logical_and"), keeps) if keeps else None
    if keep and not biases:
        return keep, None if masks[0].fill == -math.inf else masks[0].fill
    bias = functools.reduce(functools.partial(emit, "add"), biases)
    return emit(torch.where, keep, bias, -math.inf) if keep else bias, None
