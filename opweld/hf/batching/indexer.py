"""What an indexer gets in place of its cached keys, which lie on pages and differ from sequence to sequence.

The model's own code then spells out its scores on these stand-ins. They compute nothing, and only note the queries and
the heads' weights, until the top-k calls the layer. Any other arithmetic raises, so the probe refuses such a model.
An indexer that pools several tokens into a key likewise hands their states to the layer, and gets back the pools.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.fake_impls.indexer import MOST_SELECTED

LAYER_TYPE = "indexed_attention"


def _require(condition: bool) -> None:
    if not condition:
        raise NotImplementedError("its indexer's scores are not a causal, weighted sum over heads of relu(q . k)")


def _require_pools(condition: bool) -> None:
    if not condition:
        raise NotImplementedError("its indexer's pools are not runs of tokens that lie end to end")


@dataclass
class Window:
    """The tokens that are yet to be pooled. The model pads them, adds the step's own, and cuts the whole into pools."""

    layer: Any
    """Has `pool(states, tokens, places)`, which gives each token the pool that it is in."""
    places: Tensor | None = None
    """Where the model would put the states. Only the probe reads them, to see that they follow one another."""
    states: Tensor | None = None

    def scatter_add_(self, axis: int, places: Tensor, states: Tensor) -> "Window":
        _require_pools(axis == 1 and self.states is None)
        self.places, self.states = places, states
        return self

    def unflatten(self, axis: int, sizes: tuple[int, int]) -> Tensor:
        """The model drops the last pool, which could hold nothing but a tail."""
        _require_pools(axis == 1 and sizes[0] == -1 and self.states is not None)
        return F.pad(self.layer.pool(self.states, sizes[1], self.places), (0, 0, 0, 0, 0, 1))

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _require_pools(function is F.pad and args[0].states is None and tuple(args[1][:3]) == (0, 0, 0))
        return Window(args[0].layer)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@dataclass(frozen=True)
class Keys:
    layer: Any
    """Has `choose(q, keys, weights, count, masks)`."""
    new: Tensor
    """Those of the step's tokens, or of their pools, as [1, T, D]."""
    axes: tuple[str, ...] = ("batch", "keys", "channels")

    def float(self) -> "Keys":
        return self

    def transpose(self, first: int, second: int) -> "Keys":
        axes = list(self.axes)
        axes[first], axes[second] = axes[second], axes[first]
        return replace(self, axes=tuple(axes))

    def unsqueeze(self, axis: int) -> "Keys":
        return replace(self, axes=(*self.axes[:axis], "queries", *self.axes[axis:]))

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _require(function is torch.matmul and isinstance(args[0], Tensor) and args[0].dim() == 4)
        _require(args[1].axes == ("batch", "queries", "channels", "keys"))
        return Scores(args[1], args[0])


@dataclass(frozen=True)
class Scores:
    keys: Keys
    q: Tensor
    is_rectified: bool = False
    weights: Tensor | None = None
    masks: tuple[Tensor, ...] = ()
    """What the model hides. Only the probe reads them, to see that they are causal."""

    @property
    def shape(self) -> tuple[int, ...]:
        """A model chooses no more keys than there are. With so many, it asks for its whole budget, or for too much."""
        return *self.q.shape[:2], MOST_SELECTED + 1

    @property
    def device(self) -> torch.device:
        return self.q.device

    def __mul__(self, factor: Any) -> "Scores":
        """It changes no rank."""
        _require(isinstance(factor, int | float) and factor > 0)
        return self

    def __truediv__(self, divisor: Any) -> "Scores":
        return self * divisor

    def relu(self) -> "Scores":
        _require(self.weights is None)
        return replace(self, is_rectified=True)

    def sum(self, dim: int) -> "Scores":
        _require(self.is_rectified and self.weights is None and dim in (2, -2))
        return replace(self, weights=self.q.new_ones(self.q.shape[:3]))

    def squeeze(self, axis: int) -> "Scores":
        _require(self.weights is not None and axis == -2)
        return self

    def masked_fill(self, mask: Tensor, value: Any) -> "Scores":
        _require(self.weights is not None and value == -torch.inf)
        return replace(self, masks=(*self.masks, mask))

    def topk(self, k: int, dim: int = -1) -> TopK:
        """The scores only tell the padding from the keys. The indices count a sequence's keys, in ascending order."""
        _require(self.weights is not None and dim == -1)
        indices = self.keys.layer.choose(self.q, self.keys.new, self.weights, k, self.masks)
        return TopK(torch.where(indices < 0, -torch.inf, 0.0), indices.long())

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        scores = args[-1]
        _require(isinstance(scores, Scores) and scores.weights is None)
        if function is F.relu:
            return scores.relu()
        _require(function is torch.matmul and scores.is_rectified and args[0].dim() == 4 and args[0].shape[2] == 1)
        return replace(scores, weights=args[0].squeeze(2))
