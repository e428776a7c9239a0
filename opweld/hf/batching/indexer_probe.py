"""The probe's checks of an indexer: that it pools, hides and lists keys just as the engine would."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.engine.layout import Pooling
from opweld.fake_impls.indexer import MOST_SELECTED
from opweld.fake_impls.sparse import MOST_CHANNELS
from opweld.hf import windows
from opweld.hf.batching.unsupported import Unsupported
from opweld.hf.indexed_cache import COUNTS_TOKENS
from opweld.hf.interfaces.attention import Call

FAR_PAST = 958
"""After so many tokens, the second query is the last of its pool, for any usual size of pool."""


class SeenIndexer:
    """Stands in for a layer, in a call that comes after `past` tokens."""

    index_size = 0
    pooling: Pooling | None = None
    chosen: Tensor | None = None

    def __init__(self, past: int, device: torch.device) -> None:
        self.ranks = torch.arange(past + windows.QUERIES + 1, device=device)[None]
        self._past, self._ends = past, self.ranks[:, past + 1 :, None]
        self._pools: Tensor | None = None

    @property
    def ratio(self) -> int:
        return self.pooling.tokens if self.pooling else 1

    def pool(self, states: Tensor, tokens: int, places: Tensor) -> Tensor:
        """Random pools, of which the first and the last are equal."""
        if self.pooling or not places.eq(self._ends - 1 - self._past // tokens * tokens).all():
            raise Unsupported("its indexer's pools are not one series of runs of tokens")
        self.pooling = Pooling(tokens, states.shape[2], states.dtype)
        shape, generator = (1, windows.QUERIES, tokens, states.shape[2]), torch.Generator().manual_seed(0)
        self._pools = torch.randn(shape, generator=generator, device="cpu").to(states)
        self._pools[:, -1] = self._pools[:, 0]
        return self._pools

    def store_index(
        self,
        keys: Tensor,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "",
        tail: Tensor | None = None,
        **_: Any,
    ) -> None:
        if self._pools is None:
            is_plain = group_size == 1 and tail is None
        else:
            unfinished = (self._past % self.ratio + windows.QUERIES) // self.ratio
            kept = F.pad(self._pools, (0, 0, 0, 0, 0, 1))[:, unfinished]
            rounding = 4 * torch.finfo(keys.dtype).eps * keys.norm()
            is_plain = group_size == self.ratio and tail is not None and torch.equal(tail, kept)
            is_plain = is_plain and not (keys[:, 0] - keys[:, -1]).norm() > rounding
        if not is_plain or keys.shape[1] != windows.QUERIES:
            raise Unsupported("its indexer's keys do not each follow from one pool of tokens alone")

    def choose(self, q: Tensor, keys: Tensor, weights: Tensor, count: int, masks: tuple[Tensor, ...]) -> Tensor:
        """Gives each token its latest key alone, so that `tail_of` can tell whether the model adds to the choice."""
        if self.chosen is not None:
            raise Unsupported("one of its layers has two indexers")
        visible = self._ends // self.ratio
        if not (masks and self._is_causal(~functools.reduce(torch.logical_or, masks), visible)):
            raise Unsupported("its indexer's mask is not causal")
        if count > MOST_SELECTED or keys.shape[2] > MOST_CHANNELS:
            raise Unsupported(f"its indexer chooses over {MOST_SELECTED} keys, or has heads wider than {MOST_CHANNELS}")
        self.index_size, self.chosen = keys.shape[2], F.pad(visible - 1, (0, count - 1), value=-1)
        return self.chosen.clone()

    def tail_in(self, indices: Tensor) -> int | None:
        """The positions must be those of the chosen keys, and then either none or those of the unfinished pool."""
        if self.chosen is None:
            return None
        offsets = torch.arange(self.ratio, device=indices.device)
        whole = (self.chosen[..., None] * self.ratio + offsets).flatten(2).clamp(min=-1)
        tail = self._ends - self._ends % self.ratio + offsets[:-1]
        for expected in (whole, torch.cat([whole, tail.where(tail < self._ends, -1)], 2)):
            if torch.equal(indices.long(), expected):
                return expected.shape[2] - whole.shape[2]
        return None

    def _is_causal(self, is_seen: Tensor, visible: Tensor) -> bool:
        if not COUNTS_TOKENS:
            return _is_causal_mask(is_seen)
        return torch.equal(is_seen, torch.arange(is_seen.shape[-1], device=visible.device) < visible)


def tail_of(call: Call, layers: list[Any]) -> int:
    """For `Attention.tail`. `layers` end with that of the call."""
    indices, mask = call.indices, call.mask
    assert indices is not None
    tails = {layer.tail_in(indices) for layer in layers if isinstance(layer, SeenIndexer)} - {None}
    if mask is None:
        hides_more = False
    elif COUNTS_TOKENS:  # The model makes it of the indices, for the step's own keys.
        listed = (indices[..., None] == torch.arange(windows.QUERIES, device=indices.device)).any(2)
        hides_more = not torch.equal(mask if mask.dtype == torch.bool else mask == 0, listed[None])
    else:
        hides_more = not _is_causal_mask(mask)
    if len(tails) != 1 or hides_more:
        raise Unsupported("it attends to other keys than its indexer's top-k")
    return tails.pop() or 0


def _is_causal_mask(mask: Tensor) -> bool:
    """The first call's is empty, and the second is that of a `FarCache`."""
    try:
        return not mask.numel() or windows.window_of(mask) is None
    except windows.OtherMask:
        return False
