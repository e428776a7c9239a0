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
    """[pages, page size, 1, D]"""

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

    def choose(self, q: Tensor, keys: Tensor, weights: Tensor, count: int) -> Tensor:
        """Stores the indexer's keys, and gives the positions that each token attends to, as [1, T, count]."""
        assert self.index_keys is not None
        stored, batch, slots = self.index_keys, self.batch, self.group.slots
        # The slot of padding is the last of the runner's spare page.
        stored.index_put_((slots // stored.shape[1], slots % stored.shape[1]), keys[0, :, None].to(stored.dtype))
        sequences = (batch.cu_seqlens[1:], batch.lengths, batch.block_table(self.group))
        chosen = _ops.lightning_indexer(q[0].to(stored.dtype), stored, weights[0], *sequences, None, count)
        return chosen.transpose(0, 1)

    def attend_to_chosen(self, q: Tensor, wkv_b1: Tensor, wkv_b2: Tensor, scale: float, chosen: Tensor) -> Tensor:
        """To the op each token is a sequence, with a copy of its own one's block table."""
        ends, tokens = self.batch.cu_seqlens[1:], torch.arange(q.shape[2], device=q.device)
        table = self.batch.block_table(self.group)[(tokens[:, None] >= ends).sum(1).clamp(max=ends.size(0) - 1)]
        q_nope, q_rope = q[0, ..., : wkv_b1.shape[1]] @ wkv_b1, q[0, ..., wkv_b1.shape[1] :]
        queries = (x.transpose(0, 1)[:, None] for x in (q_nope, q_rope))
        caches = (x.transpose(1, 2) for x in (self.k, self.v))
        latents = _ops.sparse_mla(*queries, *caches, chosen[0, :, None, None], scale, table)
        return (latents[:, 0].transpose(0, 1) @ wkv_b2.mT).transpose(0, 1)[None]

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
            indexes = [pool.heads.allocate_index(size, page_size, self.device) for _ in kvs]
            self.pools.append([tensor for kv in kvs for tensor in kv.tensors] + [x for x in indexes if x is not None])
            for (window, layers), group in zip(pool.groups, inputs, strict=False):
                for index, kv, keys in zip(layers, kvs, indexes, strict=False):
                    tensors = (kv.k, kv.v, table, kv.k_scales, kv.v_scales)
                    made[index] = AttentionLayer(batch, group, *tensors, kv.format, (window or 0) - 1, index_keys=keys)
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
