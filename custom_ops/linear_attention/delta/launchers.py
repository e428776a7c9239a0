"""Launches of the gated delta rule's kernels, which see every tensor with its heads before its tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.tiles import tile_source, tma_can_read
from opweld.custom_ops.linear_attention.delta import chunks, config, gradients, l2norm, recurrent, scans, sequences
from opweld.custom_ops.linear_attention.delta.kda.chunks import chunk_kda_solve
from opweld.custom_ops.linear_attention.delta.kda.decays import LEVEL_0, fill_signs
from opweld.custom_ops.linear_attention.delta.kda.gradients import chunk_kda_bwd_dqkvg
from opweld.custom_ops.linear_attention.delta.reference import LONG_SEQUENCE
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty


def _forward(
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_l2norm: bool,
    cu_seqlens: Tensor | None,
    *,
    chunked: bool,
) -> None:
    out, ht = outputs[0], outputs[1] if output_final_state else None
    if cu_seqlens is not None:
        out.zero_()
    if not chunked:
        _Call(q, k, v, g, beta, scale, use_l2norm, cu_seqlens).fused_recurrent_fwd(out, initial_state, ht, None, None)
        return
    q, k, use_l2norm = l2norm.ahead_if_needed(q, k, use_l2norm)
    _solved(q, k, v, g, beta, scale, use_l2norm, cu_seqlens).chunk_fwd_h(out, initial_state, ht, None)


chunk_gated_delta_rule = partial(_forward, chunked=True)
recurrent_gated_delta_rule = partial(_forward, chunked=False)


def chunk_gated_delta_rule_backward(
    outputs: tuple[Tensor, ...],
    do: Tensor,
    dht: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    use_l2norm: bool,
    cu_seqlens: Tensor | None,
) -> None:
    if not l2norm.is_needed(k, use_l2norm):
        call = _solved(q, k, v, g, beta, scale, use_l2norm, cu_seqlens)
        _differentiate(outputs, call, do, dht, initial_state)
        return
    call = _solved(l2norm.forward(q), l2norm.forward(k), v, g, beta, scale, False, cu_seqlens)
    # These are yet to be divided by the lengths, so they may lie outside float16's range.
    grad_normed = empty(q, dtype=torch.float32), empty(k, dtype=torch.float32)
    _differentiate((*grad_normed, *outputs[2:]), call, do, dht, initial_state)
    for grad_x, grad_y, x in zip(outputs[:2], grad_normed, (q, k), strict=True):
        l2norm.backward(grad_x, grad_y, x)


def _differentiate(
    outputs: tuple[Tensor, ...], call: "_Chunked", do: Tensor, dht: Tensor | None, initial_state: Tensor | None
) -> None:
    """The chunks' states are computed again, since they take twice the memory of the values."""
    k, v = call.k, call.v
    if call.tiles.uses_warpgroups and not tma_can_read(do):
        do = empty(v).copy_(do)
    v_new, derr = empty(v), empty(v)
    dtype = config.stored_state_dtype(v.dtype, initial_state is not None and dht is not None)
    h, dh = (empty(v, (call.num_chunks, call.HV, v.shape[3], k.shape[3]), dtype) for _ in range(2))
    call.chunk_fwd_h(v_new, initial_state, None, h)
    dh0 = None if initial_state is None else outputs[5]
    call.chunk_bwd_dh(derr, dh0, dh, dht, do)

    shared = call.G != 1
    by_head = [empty(x, (*v.shape[:3], k.shape[3])) if shared else x for x in outputs[:2]]
    targets = (*by_head, *outputs[2:5])
    if call.is_varlen:
        for target in targets:
            target.zero_()
    call.chunk_bwd_dqkvg(targets, do, derr, dh, v_new, h)
    if shared:
        for total, parts in zip(outputs, by_head, strict=False):
            torch.sum(parts.unflatten(2, (k.shape[2], call.G)), 3, out=total)


def gated_delta_update(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    state_indices: Tensor | None,
    steps: Tensor | None,
    scale: float | None,
    use_l2norm: bool,
    cu_seqlens: Tensor | None,
) -> None:
    call = _Call(q, k, v, g, beta, scale, use_l2norm, cu_seqlens)
    if cu_seqlens is None:
        call.fused_recurrent_fwd(out, states, states, state_indices, steps)
        return
    if out.numel() == 0 or call.num_seqs == 0:
        out.zero_()
        return
    # Lengths are known only on the device. With no more tokens than sequences, they are most likely all 1.
    max_length = call.T if call.num_seqs >= call.T else LONG_SEQUENCE - 1
    call.fused_recurrent_fwd(out, states, states, state_indices, None, max_length)
    if max_length < call.T:
        q, k, use_l2norm = l2norm.ahead_if_needed(q, k, use_l2norm)
        chunked = _solved(q, k, v, g, beta, scale, use_l2norm, cu_seqlens, only_long=True)
        chunked.chunk_update_h(out, states, state_indices)


def _solved(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *others: Any, only_long: bool = False) -> "_Chunked":
    return (_ChunkedKda if g.dim() == 4 else _Chunked)(q, k, v, g, *others, only_long=only_long)


class _Call:
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        scale: float | None,
        use_l2norm: bool,
        cu_seqlens: Tensor | None,
    ) -> None:
        self.q, self.k, self.v, self.device, self.gpu = q, k, v, v.device, device_info(v.device)
        batch, self.T, self.HV, self.V = v.shape
        self.num_seqs = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
        self.is_varlen, self.G, self.K = cu_seqlens is not None, self.HV // k.shape[2], k.shape[3]
        self.per_channel = g.dim() == 4
        self.gates = {
            "g": _by_head(g),
            "beta": _by_head(beta),
            "scale": self.K**-0.5 if scale is None else scale,
            "USE_L2NORM": use_l2norm,
        }
        self.shared: dict[str, Any] = {
            "cu_seqlens": contiguous(cu_seqlens),
            "T": self.T,
            "HV": self.HV,
            "G": self.G,
            "K": self.K,
        }

    def num_state_tiles(self, block_v: int) -> int:
        return self.num_seqs * self.HV * ceil_div(self.V, block_v)

    def fused_recurrent_fwd(
        self,
        out: Tensor,
        h0: Tensor | None,
        ht: Tensor | None,
        indices: Tensor | None,
        steps: Tensor | None,
        max_length: int | None = None,
    ) -> None:
        tiles = config.recurrent_tiles(self.K)
        programs = self.num_state_tiles(tiles.block_v)
        launch(
            recurrent.fused_recurrent_fwd,
            programs,
            self.device,
            out=_by_head(out),
            ht=strided(ht),
            h0=strided(h0),
            q=_by_head(self.q),
            k=_by_head(self.k),
            v=_by_head(self.v),
            state_indices=contiguous(indices),
            steps=contiguous(steps),
            num_slots=self.num_seqs if h0 is None else h0.shape[0],
            num_seqs=None if max_length is None else self.num_seqs,
            max_length=max_length,
            V=self.V,
            BLOCK_K=power_of_two_above(self.K),
            BLOCK_V=tiles.block_v,
            PER_CHANNEL=self.per_channel,
            # Only programs that start before the last kernel ends have time to spare.
            PREFETCH=h0 is not None and indices is None and programs <= 8 * self.gpu.num_sms,
            num_warps=tiles.num_warps,
            **self.gates,
            **self.shared,
            **pdl_options(self.gpu),
        )


class _Chunked(_Call):
    """A call whose chunks have been solved: all of them, or only those of an update's long sequences."""

    choose_tiles = staticmethod(config.chunk_tiles)

    def __init__(self, *arguments: Any, only_long: bool = False) -> None:
        super().__init__(*arguments)
        aligned = tma_can_read(self.q, self.k, self.v)
        self.tiles = self.choose_tiles(self.gpu, self.v.dtype, self.K, self.V, aligned)
        block_t = self.tiles.block_t
        self.num_chunks = self.num_seqs * ceil_div(self.T, block_t)
        if only_long:
            self.num_chunks = self.T // (block_t // 2)
        elif self.is_varlen and self.num_seqs:
            self.num_chunks = self.T // block_t + self.num_seqs
        self.shared |= {"BLOCK_T": block_t, "BLOCK_K": self.tiles.block_k, "PRECISION": dot_precision(self.v.dtype)}
        A, Aqk = (empty(self.v, (self.num_chunks, self.HV, block_t, block_t)) for _ in range(2))
        self.factors = empty(self.v, (self.num_chunks, self.HV, chunks.NUM_FACTORS.value, block_t), torch.float32)
        channels = self.tiles.block_k if self.per_channel else 1
        chunk_decays = empty(self.v, (self.num_chunks, self.HV, channels), torch.float32)
        operands = self._solve(
            A=strided(A),
            Aqk=strided(Aqk),
            factors=self.factors,
            chunk_decays=chunk_decays,
            num_seqs=self.num_seqs,
            ONLY_LONG=only_long,
            num_warps=4,
            **self.gates,
            **self.shared,
        )
        self.scanning = self.shared | {
            **operands,
            "A": self._tiles(A, block_t, block_t),
            "Aqk": self._tiles(Aqk, block_t, block_t),
            "factors": strided(self.factors),
            "chunk_decays": chunk_decays,
            "V": self.V,
            "BLOCK_V": self.tiles.scan.block_v,
            "NUM_STAGES": self.tiles.scan.num_stages,
            "num_warps": self.tiles.scan.num_warps,
        }

    def _solve(self, **arguments: Any) -> dict[str, Any]:
        """Returns the queries and keys as the scans take them."""
        q, k = (self._rows(x, self.tiles.block_k) for x in (self.q, self.k))
        launch(chunks.chunk_kkt_solve, self.num_chunks * self.HV, self.device, q=q, k=k, **arguments)
        return {"q": q, "k": k, "k_written": None}

    def chunk_fwd_h(self, out: Tensor, h0: Tensor | None, ht: Tensor | None, h: Tensor | None) -> None:
        launch(
            scans.chunk_fwd_h,
            self.num_state_tiles(self.tiles.scan.block_v),
            self.device,
            out=_by_head(out),
            ht=strided(ht),
            h=None if h is None else strided(h.mT),
            h0=strided(h0),
            v=self._rows(self.v, self.tiles.scan.block_v),
            **pdl_options(self.gpu),
            **self.scanning,
        )

    def chunk_update_h(self, out: Tensor, states: Tensor, indices: Tensor | None) -> None:
        long_seqs = empty(out, (1 + self.num_seqs,), torch.int32)
        launch(
            sequences.list_long_sequences,
            1,
            self.device,
            long_seqs=long_seqs,
            cu_seqlens=self.shared["cu_seqlens"],
            num_seqs=self.num_seqs,
            T=self.T,
            BLOCK_N=config.LISTED_SEQUENCES,
        )
        per_sequence = self.HV * ceil_div(self.V, self.tiles.scan.block_v)
        num_lanes = config.scan_lanes(self.gpu, per_sequence, min(self.num_seqs, self.T // LONG_SEQUENCE))
        launch(
            scans.chunk_update_h,
            num_lanes * per_sequence,
            self.device,
            out=_by_head(out),
            states=strided(states),
            state_indices=contiguous(indices),
            long_seqs=long_seqs,
            num_lanes=num_lanes,
            num_slots=states.shape[0],
            STRIDE_K=states.stride(2),
            v=self._rows(self.v, self.tiles.scan.block_v),
            **self.scanning,
        )

    def chunk_bwd_dh(self, derr: Tensor, dh0: Tensor | None, dh: Tensor, dht: Tensor | None, do: Tensor) -> None:
        launch(
            scans.chunk_bwd_dh,
            self.num_state_tiles(self.tiles.scan.block_v),
            self.device,
            derr=_by_head(derr),
            dh0=strided(dh0),
            dh=strided(dh.mT),
            dht=strided(dht),
            do=self._rows(do, self.tiles.scan.block_v),
            **pdl_options(self.gpu),
            **self.scanning | {"NUM_STAGES": config.backward_scan_stages(self.tiles, self.per_channel, dh.dtype)},
        )

    def chunk_bwd_dqkvg(
        self, targets: tuple[Tensor, ...], do: Tensor, derr: Tensor, dh: Tensor, v_new: Tensor, h: Tensor
    ) -> None:
        tiles = self.tiles.gradients
        channels = self.tiles.differentiated_channels or self.tiles.block_k
        self._differentiate(
            **{f"d{name}": _by_head(x) for name, x in zip(("q", "k", "v", "g", "beta"), targets, strict=True)},
            do=self._rows(do, tiles.block_v),
            derr=self._rows(derr, tiles.block_v),
            dh=self._tiles(dh, tiles.block_v, channels),
            v_new=self._rows(v_new, tiles.block_v),
            h=self._tiles(h, tiles.block_v, channels),
            v=self._rows(self.v, tiles.block_v),
            num_seqs=self.num_seqs,
            V=self.V,
            BLOCK_V=tiles.block_v,
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
            **self.gates,
            **self.shared,
        )

    def _differentiate(self, **arguments: Any) -> None:
        q, k = self.scanning["q"], self.scanning["k"]
        launch(gradients.chunk_bwd_dqkvg, self.num_chunks * self.HV, self.device, q=q, k=k, **arguments)

    def _rows(self, tokens: Tensor, block_n: int) -> Any:
        """TMA would read on into the next varlen sequence, whose values may not even be finite."""
        by_head = tokens.transpose(1, 2)
        return strided(by_head) if self.is_varlen else self._tiles(by_head, self.tiles.block_t, block_n)

    def _tiles(self, tensor: Tensor, block_m: int, block_n: int) -> Any:
        return tile_source(tensor, block_m, block_n, self.tiles.uses_warpgroups)


class _ChunkedKda(_Chunked):
    """With a decay for each channel. The scans are the same, on decayed copies of q and k for each value head."""

    choose_tiles = staticmethod(config.kda_tiles)

    def _solve(self, **arguments: Any) -> dict[str, Any]:
        block_t = self.tiles.block_t
        num_levels = block_t.bit_length() - 1
        signs = empty(self.v, (LEVEL_0.value + num_levels, block_t, block_t), torch.float16)
        launch(fill_signs, len(signs), self.device, signs=signs, BLOCK_T=block_t)
        self.levels = {"signs": signs, "NUM_LEVELS": num_levels}
        q, k, k_written = (empty(self.v, (len(self.v), self.HV, self.T, self.K)) for _ in range(3))
        launch(
            chunk_kda_solve,
            self.num_chunks * self.HV,
            self.device,
            q_read=strided(q),
            k_read=strided(k),
            k_written=strided(k_written),
            q=_by_head(self.q),
            k=_by_head(self.k),
            BLOCK_C=self.tiles.solved_channels,
            **self.levels,
            **arguments,
        )
        decayed = {"q": q, "k": k, "k_written": k_written}
        return {name: self._rows(x.transpose(1, 2), self.tiles.block_k) for name, x in decayed.items()} | {"G": 1}

    def _differentiate(self, **arguments: Any) -> None:
        del arguments["beta"]  # It is among the factors.
        shape = (self.num_chunks, self.HV, 2, self.tiles.block_t, self.tiles.block_t)
        dtype = torch.bfloat16 if self.v.dtype == torch.bfloat16 else torch.float32
        launch(
            chunk_kda_bwd_dqkvg,
            self.num_chunks * self.HV,
            self.device,
            scratch=empty(self.v, shape, dtype),
            q=_by_head(self.q),
            k=_by_head(self.k),
            factors=self.factors,
            BLOCK_C=self.tiles.differentiated_channels,
            **self.levels,
            **arguments,
        )


def _by_head(tokens: Tensor) -> Any:
    return strided(tokens.transpose(1, 2))
