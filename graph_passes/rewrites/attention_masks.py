"""Turns the masking steps of an attention site into the op's one mask."""

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.fx import Node

from opweld.custom_ops.attention.flash.reference import HIDING_GAP
from opweld.graph_passes.matching.conditions import Flags
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline
from opweld.graph_passes.matching.patterns import find
from opweld.graph_passes.matching.sharing import shared_call
from opweld.graph_passes.matching.values import Size, dtype, hint, rank, same, shape
from opweld.graph_passes.matching.views import unexpanded

# A fill absorbs a score that is added to it if the floats around it lie this far apart, as at float16's minimum.
_ABSORBING_SPACING = 32
# Of a fill, what is left at least once a later bias has been added to it.
_LEAST_SHARE = 63 / 64
# A filled score that lies this far below its row's best mask value has no weight.
_WEIGHTLESS_GAP = 1024.0


class Window(NamedTuple):
    """The ops' arguments of these names."""

    causal: bool = False
    bottom_right: bool = False
    window_left: int = -1
    window_right: int = -1


class Merged(NamedTuple):
    """The op's `mask` and `mask_fill`."""

    mask: Node
    fill: float | None = None


@dataclass(frozen=True)
class Mask:
    """Adds `node * scale` to the scores. Or, given a `fill`, puts that wherever `node` is not `keeps`.

    Given `flags`, their conjunction stands in for `node`: as it is, or as 0 where it holds and `penalty` elsewhere.
    """

    node: Node
    folded: bool  # whether it applies to 3-D scores
    scale: float = 1.0
    rounding: torch.dtype | None = None  # the dtype that a bias is first cast to, or that a fill is stored in
    fill: float | None = None
    keeps: bool = True
    flags: tuple[Flags, ...] = ()
    penalty: float | None = None

    @classmethod
    def additive(cls, node: Node, scores: Node, rounding: torch.dtype | None = None) -> "Mask":
        return cls(unexpanded(node), rank(scores) == 3, rounding=rounding)

    @classmethod
    def boolean(cls, node: Node, scores: Node, *, keeps: bool, fill: float = -math.inf) -> "Mask":
        node = unexpanded(node)
        while (negation := find(node, "invert", "logical_not")) and dtype(negation.input) == torch.bool:
            node, keeps = unexpanded(negation.input), not keeps
        return cls(node, rank(scores) == 3, rounding=dtype(scores), fill=fill, keeps=keeps)

    def scaled(self, factor: float) -> "Mask":
        if self.fill is None:
            return replace(self, scale=factor)
        return replace(self, fill=as_stored(self.fill * factor, torch.float32))

    @property
    def axes(self) -> set[int]:
        """Those that it varies along, counted from the end: -1 is the keys'."""
        own = [axis for axis, size in enumerate(shape(self.node)) if not same(size, 1)]
        axes = [axis for flags in self.flags for axis in flags.axes if axis is not None] if self.flags else own
        return {axis - rank(self.node) for axis in axes}

    @property
    def has_finite_fill(self) -> bool:
        return self.fill not in (None, -math.inf)


def as_stored(fill: float, to: torch.dtype) -> float:
    """-1e9, say, is -inf in float16."""
    return float(torch.tensor(fill, dtype=torch.float64).to(to)) if math.isfinite(fill) else fill


def check_masks(masks: list[Mask]) -> None:
    fills = {mask.fill for mask in masks}
    # The op takes a huge negative fill out of a row's log-sum-exp. A positive one would absorb that, or overflow.
    if any(fill is not None and not fill <= 0 for fill in fills):
        raise Decline("it fills masked scores with a positive value or NaN")
    if len(fills) > 1 and not all(_absorbs_scores(mask) for mask in masks if mask.has_finite_fill):
        raise Decline("it combines another mask with a fill value that is too near 0 to hide a score")


def _absorbs_scores(mask: Mask) -> bool:
    spacing = -(mask.fill or 0) * torch.finfo(mask.rounding or torch.float32).eps
    return (mask.fill or 0) <= -HIDING_GAP and spacing >= _ABSORBING_SPACING


def split_heads(emit: Emitter, node: Node, folded_heads: Size) -> Node:
    """A 4-D view of a tensor whose first axis, if it has three, is batch * heads or broadcasts over that."""
    if rank(node) != 3 or same(shape(node)[0], 1):
        return emit.pad_rank(node, 4)
    return emit("unflatten", node, 0, (-1, hint(folded_heads)))


def merge(emit: Emitter, masks: list[Mask], folded_heads: Size) -> Merged:
    once = functools.partial(shared_call, emit)
    nodes = [_operand(emit, mask, folded_heads) for mask in masks]
    if len({mask.fill for mask in masks}) > 1 and any(mask.has_finite_fill for mask in masks):
        return _in_sequence(emit, masks[::-1], nodes[::-1])
    biases: list[Node] = []
    keeps: list[Node] = []
    for mask, node in zip(masks, nodes, strict=True):
        if mask.fill is not None:
            keeps.append(node)
        else:  # arithmetic on a bias must not round it
            biases.append(emit.cast(node, torch.float32) if biases else node)

    keep = functools.reduce(functools.partial(once, "logical_and"), keeps) if keeps else None
    if keep and not biases:
        return Merged(keep, masks[0].fill if masks[0].has_finite_fill else None)
    bias = functools.reduce(functools.partial(emit, "add"), biases)
    return Merged(emit(torch.where, keep, bias, -math.inf) if keep else bias)


def _operand(emit: Emitter, mask: Mask, folded_heads: Size) -> Node:
    """In 4-D: the scaled bias, or else where the scores are kept."""
    node = _conjunction(emit, mask) if mask.flags else mask.node
    node = split_heads(emit, node, folded_heads) if mask.folded else emit.pad_rank(node, 4)
    if mask.fill is not None:
        return node if mask.keeps else emit("logical_not", node)
    node = emit.cast(node, mask.rounding or dtype(node))
    return node if mask.scale == 1 else shared_call(emit, "mul", emit.cast(node, torch.float32), mask.scale)


def _conjunction(emit: Emitter, mask: Mask) -> Node:
    once = functools.partial(shared_call, emit)
    keep = functools.reduce(
        functools.partial(once, "logical_and"), (laid_out(emit, flags, rank(mask.node)) for flags in mask.flags)
    )
    if mask.penalty is None:
        return keep
    zeros = once(torch.zeros_like, keep, dtype=dtype(mask.node))
    return once(torch.where, keep, zeros, mask.penalty)


def laid_out(emit: Emitter, flags: Flags, ndim: int) -> Node:
    node, axes = flags.node, [axis for axis in flags.axes if axis is not None]
    if len(flags.axes) != ndim or any(axis not in (None, dim) for dim, axis in enumerate(flags.axes)):
        if None in flags.axes:
            node = emit(operator.getitem, node, tuple(0 if axis is None else slice(None) for axis in flags.axes))
        node = emit.permute(node, [axes.index(axis) for axis in sorted(axes)])
        node = emit(operator.getitem, node, tuple(slice(None) if dim in axes else None for dim in range(ndim)))
    return node if flags.wanted else emit("logical_not", node)


def _in_sequence(emit: Emitter, masks: list[Mask], nodes: list[Node]) -> Merged:
    """One bias for finite fills among other masks: what the steps, in their order, make of a score of 0.

    A fill replaces a score, where a bias only adds to it. The op tells the two apart by their size.
    """
    once = functools.partial(shared_call, emit)
    biases = [dtype(node) for mask, node in zip(masks, nodes, strict=True) if mask.fill is None]
    narrow = len(biases) == 1 and masks[0].fill is None
    narrow = narrow and all(mask.fill is None or as_stored(mask.fill, biases[0]) == mask.fill for mask in masks)
    to = biases[0] if narrow else torch.float32
    values = emit.cast(nodes[0], to) if masks[0].fill is None else once("new_zeros", nodes[0], (), dtype=to)
    kept, stored = None, to
    for step, (mask, node) in enumerate(zip(masks, nodes, strict=True)):
        if mask.fill is not None:
            values = once(torch.where, node, values, mask.fill)
            kept, stored = once("logical_and", kept, node) if kept else node, mask.rounding or to
        elif step:
            values = once("add", values, emit.cast(node, to))
            if kept and stored != to:  # float16's minimum absorbs a bias only in float16
                values = once(torch.where, kept, values, emit.cast(emit.cast(values, stored), to))
    threshold = _LEAST_SHARE * max(mask.fill or 0 for mask in masks if mask.has_finite_fill)
    return Merged(_apart_from_fills(emit, values, kept, threshold), threshold)


def _apart_from_fills(emit: Emitter, values: Node, kept: Node | None, threshold: float) -> Node:
    """Raises a row whose best bias is as low as a fill, unless a filled key has weight there. Its softmax stays."""
    once = functools.partial(shared_call, emit)
    constant = once("detach", values)
    best, best_filled = (once("amax", x, -1, True) for x in (constant, once(torch.where, kept, -math.inf, constant)))
    is_low = once(
        "logical_and", once("le", best, threshold), once("gt", once("sub", best, best_filled), _WEIGHTLESS_GAP)
    )
    raised = once("add", once("sub", values, best), _LEAST_SHARE * threshold)
    return once(torch.where, is_low, once(torch.where, kept, raised, -math.inf), values)
