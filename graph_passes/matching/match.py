"""What a rewrite hands to the driver."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.values import Size
from opweld.graph_passes.policy import Rule


class Decline(Exception):
    """The site is of the rewrite's kind and stays as it is. The user reads the reason in `explain`'s report."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)


@dataclass(frozen=True)
class Match:
    """A claim that `build` computes `results` from `inputs`. The nodes in between are the match's span.

    A matcher vouches for the arithmetic alone, reading the graph as if nothing were ever mutated and every cast
    between floats were exact. `safety.plan` checks all that this leaves out.
    """

    results: Sequence[Node]
    inputs: Sequence[Node | None]
    build: Callable[[Emitter], Sequence[Node]]  # a node for each result that is a tensor, which is cast to its dtype
    dtype: torch.dtype  # the precision that the op works at
    features: Sequence[Size]  # sizes that the matcher took for constants, such as the head size
    profit: Rule
    fallback: "Match | None" = None  # a smaller match, for when this one is unsafe
    updates: Sequence[Node] = ()  # results that write in place; for each, `build` writes and returns the same tensor
    recomputed: Sequence[Node] = ()  # nodes of the span that may stay, with their operands, for other users
    any_size: Sequence[Node] = ()  # slices of the span whose bounds may vary, since the matcher compared their shapes
    unwritten: Sequence[Node] = ()  # inputs whose values the matcher inferred from the calls that made them
    reshaped: Sequence[Node] = ()  # results that get another shape, which the matcher knows all their users to take
    unwrapped: Sequence[Node] = ()  # inputs of a tensor subclass, whose inner tensors `build` reads
    layers: Sequence[Node] = ()  # calls whose modules the report names, since their precision changes
    draws: bool = False  # whether the site draws random numbers, which `build` does in another way
    build_for_torch: Callable[[Emitter], Sequence[Node]] | None = None  # for when the policy answers `PREFERS_TORCH`

    def or_else(self, fallback: "Match") -> "Match":
        """With `fallback` after its own."""
        return replace(self, fallback=self.fallback.or_else(fallback) if self.fallback else fallback)
