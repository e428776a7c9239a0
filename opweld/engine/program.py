"""A model, as the engine sees it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from opweld.engine.cache import PagedCache
from opweld.engine.layout import Layout
from opweld.graph_passes.repeats.sizes import set_few_rows_apart, tie_sizes

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From tokens [1, T], their positions [1, T] and the rows that are wanted [S], to those rows' logits [S, V]."""


@dataclass(eq=False)
class Program:
    layout: Layout
    bind: Callable[[PagedCache], Callable[[], None]]
    """Gives a function that calls `run_step` on the cache."""
    weights: Callable[[], list[Tensor]]
    is_observed: bool
    """Whether someone else's code runs in each step, and so must see only those that requests need."""
    activation_bytes: dict[tuple[int, int], int] = field(default_factory=dict)
    """What steps of so many tokens and sequences were found to need."""
    takes_one_token: bool = False
    """Whether a step of one token has been compiled. Until then it is padded to two, and misses the GEMV."""


@contextmanager
def as_in_a_new_thread(device: torch.device) -> Iterator[None]:
    """Steps run in one. So what a caller's thread prepares for them must not depend on that thread's modes."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def run_step(forward: Forward, cache: PagedCache) -> None:
    """All that is compiled. It returns nothing, and reads only tensors that stay where they are."""
    batch = cache.batch
    tie_sizes([batch.tokens, batch.positions, *[group.slots for group in batch.groups]])
    tie_sizes([batch.logits, batch.lengths, batch.last_rows, batch.state_slots])
    tie_sizes([batch.lengths, *[group.page_offsets for group in batch.groups]])
    if batch.has_indexer:
        tie_sizes([batch.tokens, batch.owners])
        tie_sizes([batch.lengths, *(tables := [group.table for group in batch.groups])])
        tie_sizes(tables, 1)
    set_few_rows_apart(batch.tokens.shape[0])
    drawn = batch.sampled[(-1 - batch.tokens).clamp(min=0)].clamp(min=0)  # A failed draw is -1.
    tokens = drawn.where(batch.tokens < 0, batch.tokens)
    batch.logits.copy_(forward(tokens[None], batch.positions[None].long(), batch.last_rows.long()))
    for tensors in (cache.states, *cache.pools):  # Last, since a layer must be the first to reach its own tensors.
        tie_sizes(tensors)
