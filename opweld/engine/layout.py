"""What a model keeps of a sequence, and how the cache's memory is divided for it.

Layers of one shape form a pool, whose pages serve all their windows. So what a sliding window frees can go to a layer
of full attention. The pool's layers are dealt into groups of one window and of equal size, and a page holds the
tokens of one group: the groups' first layers share one tensor, their second layers another, and so on.
"""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opweld.custom_ops.runtime.launch import ceil_div
from opweld.engine.tables import Group
from opweld.functional.kv_cache import KVCache


class Pooling(NamedTuple):
    """Of an indexer that makes one key of the states of several tokens."""

    tokens: int
    state_size: int
    dtype: torch.dtype


class Heads(NamedTuple):
    num_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    index_size: int = 0
    """Of the key that its indexer keeps for each token or pool of tokens, if it has one."""
    pooling: Pooling | None = None

    def allocate(self, pages: int, page_size: int, format: str, device: torch.device | str) -> KVCache:
        """Not cleared, since attention reads only what has been written."""
        sizes = (pages, self.num_heads, page_size, self.key_size)
        outline = KVCache.allocate(*sizes, format, value_size=self.value_size, dtype=self.dtype, device="meta")
        tensors = (torch.empty_like(tensor, device=device) for tensor in outline.tensors)
        named: dict[str, Any] = dict(zip(("k", "v", "k_scales", "v_scales"), tensors, strict=False))
        return KVCache(**named, format=format)

    def allocate_index(self, pages: int, page_size: int, device: torch.device | str) -> dict[str, torch.Tensor]:
        """The fields of an `AttentionLayer` that its indexer needs."""
        tokens, tensors = self.pooling.tokens if self.pooling else 1, {}
        if self.index_size:
            shape = (pages, page_size // tokens, 1, self.index_size)
            tensors["index_keys"] = torch.empty(shape, dtype=self.dtype, device=device)
        if self.pooling:
            _, size, dtype = self.pooling
            tensors["unpooled"] = torch.empty(pages, tokens, size, dtype=dtype, device=device)
        return tensors

    def page_bytes(self, page_size: int, format: str) -> int:
        index_bytes = sum(tensor.nbytes for tensor in self.allocate_index(1, page_size, "meta").values())
        return page_size * self.allocate(0, 1, format, "meta").bytes_per_token + index_bytes


class Latents(NamedTuple):
    """Of a layer that keeps one head: latents in place of keys, and their rotary channels in place of values."""

    num_heads: int
    """Of its queries."""
    up_projection: str
    """The program's name for what expands them."""


@dataclass(frozen=True)
class Attention:
    heads: Heads
    window: int | None = None
    source: int | None = None
    """The earlier layer whose keys and values it reads, if it has none of its own."""
    static_scales: tuple[tuple[float, ...], ...] | None = None
    """Of its keys and of its values, for each head, in the format that needs them."""
    latents: Latents | None = None
    is_sparse: bool = False
    """Whether a query reads only the keys that an indexer has chosen: the layer's own, or an earlier one's."""
    tail: int = 0
    """So many places at the end of a query's choice are for the tokens after its last whole pool."""


@dataclass(frozen=True)
class DeltaNet:
    """A convolution and a recurrence, which may also be Mamba-2's."""

    history: tuple[int, ...]
    state: tuple[int, ...]
    dtype: torch.dtype
    """Of the convolution's history. The state is float32."""

    @property
    def bytes(self) -> int:
        return math.prod(self.history) * self.dtype.itemsize + math.prod(self.state) * torch.float32.itemsize


class Pool(NamedTuple):
    heads: Heads
    groups: list[tuple[int | None, list[int]]]
    """Each group's window and layers."""

    @property
    def depth(self) -> int:
        return max(len(layers) for _, layers in self.groups)


@dataclass(frozen=True)
class Layout:
    layers: tuple[Attention | DeltaNet | None, ...]
    """None for one that keeps nothing."""
    format: str
    vocabulary: int
    logits_dtype: torch.dtype
    device: torch.device
    hybrids: tuple[int, ...] = ()
    """The layers of attention that also have states. Those come last in `layers`, in this order."""

    @functools.cached_property
    def pools(self) -> list[Pool]:
        kinds: dict[Heads, dict[int | None, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, layer in enumerate(self.layers):
            if isinstance(layer, Attention) and layer.source is None:
                kinds[layer.heads][layer.window].append(index)
        return [Pool(heads, _deal(windows)) for heads, windows in kinds.items()]

    @functools.cached_property
    def groups(self) -> list[Group]:
        return [Group(index, window) for index, pool in enumerate(self.pools) for window, _ in pool.groups]

    @functools.cached_property
    def latents(self) -> tuple[int, Latents] | None:
        """Those of the first layer that may expand any, after the number of its group."""
        groups = [layers for pool in self.pools for _, layers in pool.groups]
        for index, layer in enumerate(self.layers):
            if isinstance(layer, Attention) and layer.latents and not layer.is_sparse:
                return next(number for number, layers in enumerate(groups) if index in layers), layer.latents
        return None

    @functools.cached_property
    def has_indexer(self) -> bool:
        return any(pool.heads.index_size for pool in self.pools)

    def fitting_page_size(self, wanted: int) -> int:
        """An indexer's pool must not straddle two pages, of which only the first might be shared."""
        unit = math.lcm(*(pool.heads.pooling.tokens for pool in self.pools if pool.heads.pooling))
        return ceil_div(wanted, unit) * unit

    @property
    def state_bytes(self) -> int:
        """Of one sequence."""
        return sum(layer.bytes for layer in self.layers if isinstance(layer, DeltaNet))

    def pool_sizes(self, pages: int, page_size: int, max_tokens: int, max_sequences: int) -> list[int]:
        """Enough for `pages` pages in each group, or for all that its window can ever hold."""
        sizes = [0] * len(self.pools)
        for pool, window in self.groups:
            most = ceil_div(window, page_size) * max_sequences + ceil_div(max_tokens, page_size) if window else pages
            sizes[pool] += min(pages, most + 2 * max_sequences)
        return sizes

    def page_bytes(self, page_size: int) -> list[int]:
        """In each pool."""
        return [pool.depth * pool.heads.page_bytes(page_size, self.format) for pool in self.pools]


def _deal(windows: dict[int | None, list[int]]) -> list[tuple[int | None, list[int]]]:
    """Into the fewest groups that leave at most an eighth of a page unused."""
    counts = [len(layers) for layers in windows.values()]
    depths = range(max(counts), 0, -1)
    depth = next(depth for depth in depths if 8 * sum(-count % depth for count in counts) <= sum(counts))
    return [(window, layers[n : n + depth]) for window, layers in windows.items() for n in range(0, len(layers), depth)]
