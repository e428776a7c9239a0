"""The cache's tensors, and each layer's ops on them."""

import itertools
from array import array
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opweld.engine.batch import Batch, GroupInputs, to_device
from opweld.engine.expansion import least_readers
from opweld.engine.layout import Attention, DeltaNet, Layout
from opweld.engine.scheduler import Step
from opweld.graph_passes.repeats.sizes import resident

_ops = torch.ops.opweld


# The layers are frozen records of tensors, so that equal ones are seen to be so, and are traced once.
@dataclass(frozen=True, eq=False)
class AttentionLayer:
    batch: Batch
    group: GroupInputs
    k: Tensor
    v: Tensor
    every_page: Tensor
    """As a block table, it makes a slot a position."""
    k_scales: Tensor | None
    v_scales: Tensor | None
    format: str
    window_left: int
    static_scales: Tensor | None = None
    writes: bool = True
    index_keys: Tensor | None = None
    """[pages, keys of a page, 1, D]"""
    unpooled: Tensor | None = None
    """[pages, tokens of a pool, D]: the states of each page's latest pool, which a later step may have to finish."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, softcap: float, sinks: Tensor | None
    ) -> Tensor:
        """[1, heads, T, D] in, and [1, T, heads, D] out."""
        if self.writes:
            self.append(k, v)
        options = (self.k_scales, self.v_scales, self.format, scale, self.window_left, softcap, sinks)
        return _ops.paged_attention(q[0].transpose(0, 1), self.k, self.v, *self._places, *options)[None]

    def append(self, k: Tensor, v: Tensor) -> None:
        coding = (self.k_scales, self.v_scales, self.format, None, self.static_scales)
        _ops.kv_cache_append(k, v, self.k, self.v, self.group.slots[None], self.every_page, *coding)

    def attend_to_latents(self, q: Tensor, wkv_b1: Tensor, wkv_b2: Tensor, scale: float) -> Tensor:
        """Those of the step have been appended."""
        keys, prefix_pages = self.batch.expansion
        options = (scale, keys, least_readers(q.shape[1]), prefix_pages)
        return _ops.paged_mla(q[0].transpose(0, 1), self.k, self.v, wkv_b1, wkv_b2, *self._places, *options)[None]

    def pools_of(self, states: Tensor) -> Tensor:
        """From [T, D], the pool that each token is in, as [T, tokens of a pool, D].

        A pool's tokens all get the same rows, and so write one key. An unfinished pool is filled with others' states,
        and no query sees its key before it is written again.
        """
        assert self.unpooled is not None
        batch, count, pages = self.batch, states.shape[0], self.group.slots // self.k.shape[2]
        firsts = torch.arange(count, device=states.device) - batch.positions % self.unpooled.shape[1]
        rows = firsts[:, None] + torch.arange(self.unpooled.shape[1], device=states.device)
        is_new = rows >= batch.cu_seqlens[batch.owners][:, None]
        pools = states[rows.clamp(0, count - 1)].where(is_new[..., None], self.unpooled[pages])
        self.unpooled.index_put_((pages[batch.last_rows].where(batch.lengths > 0, -1),), pools[batch.last_rows])
        return pools

    def choose(self, q: Tensor, keys: Tensor, weights: Tensor, count: int) -> Tensor:
        """Stores the indexer's key of each token or of its pool, and gives the best for each, as [1, T, count]."""
        assert self.index_keys is not None
        stored, batch, slots, page_size = self.index_keys, self.batch, self.group.slots, self.k.shape[2]
        ratio = page_size // stored.shape[1]
        # The slot of padding is the last of the runner's spare page.
        stored.index_put_((slots // page_size, slots % page_size // ratio), keys[0, :, None].to(stored.dtype))
        operands = (q[0].to(stored.dtype), stored, weights[0], batch.cu_seqlens[1:], batch.lengths, self.group.table)
        return _ops.lightning_indexer(*operands, sparse_count=count, cmp_ratio=ratio).transpose(0, 1)

    def with_tails(self, chosen: Tensor, tail: int) -> Tensor:
        """Sets the last `tail` of each token's positions, in [1, T, n], to those after its last whole pool."""
        if not tail:
            return chosen
        ends = self.batch.positions[None, :, None] + 1
        tails = ends - ends % (tail + 1) + torch.arange(tail, device=ends.device, dtype=ends.dtype)
        return torch.cat([chosen[..., :-tail], tails.where(tails < ends, -1)], 2)

    def attend_to_chosen_latents(
        self, q: Tensor, wkv_b1: Tensor, wkv_b2: Tensor, scale: float, chosen: Tensor
    ) -> Tensor:
        """To the op each token is a sequence, with a copy of its own one's row of the block table."""
        q_nope, q_rope = q[0, ..., : wkv_b1.shape[1]] @ wkv_b1, q[0, ..., wkv_b1.shape[1] :]
        queries = (x.transpose(0, 1)[:, None] for x in (q_nope, q_rope))
        caches, table = (x.transpose(1, 2) for x in (self.k, self.v)), self.group.table[self.batch.owners]
        latents = _ops.sparse_mla(*queries, *caches, chosen[0, :, None, None], scale, table)
        return (latents[:, 0].transpose(0, 1) @ wkv_b2.mT).transpose(0, 1)[None]

    def attend_to_chosen(self, q: Tensor, k: Tensor, v: Tensor, scale: float, chosen: Tensor) -> Tensor:
        """To the op, each head of a page is a page, and a token's heads that read it are a sequence.

        The values stand for latents that score 0, and the keys for their rotary parts.
        """
        if self.writes:
            self.append(k, v)
        count, heads = q.shape[2], self.k.shape[1]
        pages = self.group.table[self.batch.owners][:, None] * heads
        table = (pages + torch.arange(heads, device=q.device, dtype=pages.dtype)[:, None]).flatten(0, 1)
        lists = chosen[0, :, None].expand(-1, heads, -1).flatten(0, 1)[:, None, None]
        queries = q[0].transpose(0, 1).reshape(count * heads, 1, q.shape[1] // heads, q.shape[3])
        zeros = q.new_zeros(v.shape[3]).expand(*queries.shape[:3], -1)
        values, keys = (x.flatten(0, 1)[:, :, None] for x in (self.v, self.k))
        return _ops.sparse_mla(zeros, queries, values, keys, lists, scale, table).view(1, count, q.shape[1], v.shape[3])

    @property
    def _places(self) -> tuple[Tensor, ...]:
        return self.batch.cu_seqlens, self.batch.lengths, self.batch.pages, self.group.page_offsets


@dataclass(frozen=True, eq=False)
class DeltaNetLayer:
    batch: Batch
    history: Tensor
    states: Tensor

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        slots, bounds = self.batch.state_slots, self.batch.cu_seqlens
        return _ops.causal_conv1d_update(x, self.history, weight, bias, activation, slots, cu_seqlens=bounds)

    def recur(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalizes: bool) -> Tensor:
        slots, bounds = self.batch.state_slots, self.batch.cu_seqlens
        return _ops.gated_delta_update(q, k, v, g, beta, self.states, slots, None, None, normalizes, bounds)

    def scan(self, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *settings: Any) -> Tensor:
        slots, bounds = self.batch.state_slots, self.batch.cu_seqlens
        return _ops.ssm_varlen_update(x, dt, A, B, C, self.states, bounds, slots, *settings)


class PagedCache:
    """Its numbers of pages and slots are dynamic, so that a cache of another size compiles nothing."""

    def __init__(self, layout: Layout, batch: Batch, pool_sizes: list[int], page_size: int, slots: int) -> None:
        self.batch, self.device = batch, layout.device
        made: dict[int, AttentionLayer | DeltaNetLayer] = {}
        self.pools: list[list[Tensor]] = []
        self.states: list[Tensor] = []
        inputs = iter(batch.groups)
        for pool, size in zip(layout.pools, pool_sizes, strict=True):
            table = resident(torch.arange(size, dtype=torch.int32, device=self.device)[None].clone(), [1])
            kvs = [pool.heads.allocate(size, page_size, layout.format, self.device) for _ in range(pool.depth)]
            indexes: list[dict[str, Any]] = [pool.heads.allocate_index(size, page_size, self.device) for _ in kvs]
            self.pools.append([x for kv in kvs for x in kv.tensors] + [x for index in indexes for x in index.values()])
            for (window, layers), group in zip(pool.groups, inputs, strict=False):
                for index, kv, indexer in zip(layers, kvs, indexes, strict=False):
                    tensors = (kv.k, kv.v, table, kv.k_scales, kv.v_scales)
                    made[index] = AttentionLayer(batch, group, *tensors, kv.format, (window or 0) - 1, **indexer)
        for index, layer in enumerate(layout.layers):
            if isinstance(layer, DeltaNet):
                # Its channels are contiguous, as they are in what it is made from.
                history = torch.zeros(slots, *layer.history[::-1], dtype=layer.dtype, device=self.device).mT.detach()
                states = torch.zeros(slots, *layer.state, dtype=torch.float32, device=self.device)
                made[index] = DeltaNetLayer(batch, history, states)
                self.states += history, states
            elif isinstance(layer, Attention) and layer.source is not None:
                source = made[layer.source]
                assert isinstance(source, AttentionLayer)
                made[index] = replace(source, writes=False)
            elif layer and layer.static_scales:
                scales = resident(torch.tensor(layer.static_scales, device=self.device))
                own = made[index]
                assert isinstance(own, AttentionLayer)
                made[index] = replace(own, static_scales=scales)
        self.layers = [made.get(index) for index in range(len(layout.layers))]
        self.bytes = sum(resident(tensor).nbytes for tensor in itertools.chain(self.states, *self.pools))

    def start_states(self, step: Step) -> None:
        if not (self.states and step.admitted):
            return
        fresh = [sequence.slot for sequence, donor in step.admitted if donor is None]
        copied = [(sequence.slot, donor) for sequence, donor in step.admitted if donor is not None]
        slots = to_device(array("q", [*fresh, *itertools.chain(*copied)]), torch.int64, self.device)
        zeroed, targets, donors = slots[: len(fresh)], slots[len(fresh) :: 2], slots[len(fresh) + 1 :: 2]
        for tensor in self.states:
            if fresh:
                tensor.index_fill_(0, zeroed, 0)
            if copied:
                tensor.index_copy_(0, targets, tensor.index_select(0, donors))
