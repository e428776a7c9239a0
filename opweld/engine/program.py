"""A model, as the engine sees it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from opweld.engine.cache import PagedCache
from opweld.engine.layout import Layout
from opweld.graph_passes.policy import FEW_ROWS

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From tokens [1, T], their positions [1, T] and the rows that are wanted [S], to those rows' logits [S, V]."""


@dataclass(eq=False)
class Program:
    layout: Layout
    bind: Callable[[PagedCache], Callable[[], None]]
    """Gives a function that calls `run_step` on the cache."""
    weights: Callable[[], Iterable[Tensor]]
    is_observed: bool
    """Whether someone else's code runs in each step, and so must see only those that requests need."""
    activation_bytes: dict[tuple[int, int], int] = field(default_factory=dict)
    """What steps of so many tokens and sequences were found to need."""


def run_step(forward: Forward, cache: PagedCache) -> None:
    """All that is compiled. It returns nothing, and reads only tensors that stay where they are."""
    batch = cache.batch
    # Comparing sizes makes them one symbol, without which no two layers would be equal.
    for sizes in cache.equal_sizes():
        for size in sizes[1:]:
            if size != sizes[0]:
                raise ValueError("opweld: the tensors of a step differ in size")
    # This guard gives steps of few rows a graph of their own, whose linear layers take in the norms.
    if batch.tokens.shape[0] <= FEW_ROWS:
        pass
    drawn = batch.sampled[(-1 - batch.tokens).clamp(min=0)].clamp(min=0)  # A failed draw is -1.
    tokens = drawn.where(batch.tokens < 0, batch.tokens)
    batch.logits.copy_(forward(tokens[None], batch.positions[None].long(), batch.last_rows.long()))
