"""Launches of Mamba-2's kernels, which see every tensor with its heads before its tokens."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.tiles import tile_source, tma_can_read
from opweld.custom_ops.linear_attention.delta.config import stored_state_dtype
from opweld.custom_ops.linear_attention.delta.reference import LONG_SEQUENCE
from opweld.custom_ops.linear_attention.ssm import chunks, config, gradients, recurrent, scan
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty


def ssm_chunk_scan(
    outputs: tuple[Tensor, Tensor],
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float | None,
    return_final_states: bool,
) -> None:
    y, final_states = outputs
    if cu_seqlens is not None:
        y.zero_()
    call = _Chunked(x, dt, A, B, C, D, dt_bias, seq_idx, cu_seqlens, dt_softplus, dt_min, dt_max)
    call.chunk_scan(call.x, call.B, initial_states, y=y, ht=final_states if return_final_states else None)


def ssm_chunk_scan_backward(
    outputs: tuple[Tensor, ...],
    dy: Tensor,
    dht: Tensor | None,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float | None,
) -> None:
    """The chunks' states are computed again, since they take several times the memory of x."""
    dx, ddt, dA, dB, dC, dD, ddt_bias, dh0 = outputs
    call = _Chunked(x, dt, A, B, C, D, dt_bias, seq_idx, cu_seqlens, dt_softplus, dt_min, dt_max)
    dy, x, B, C = call.aligned(dy), call.x, call.B, call.C
    dtype = stored_state_dtype(x.dtype, initial_states is not None and dht is not None)
    h, dh = (empty(x, (call.num_chunks, call.H, call.P, call.N), dtype) for _ in range(2))
    call.chunk_scan(x, B, initial_states, h=h)
    call.chunk_scan(dy, C, dht, h=dh, ht=None if initial_states is None else dh0, reverse=True)

    by_head = call.chunk_bwd_dx(dx, ddt, dy, dh, h).sum(0)
    for index, (grad, given) in enumerate(((dA, A), (dD, D), (ddt_bias, dt_bias))):
        if given is not None:
            grad.copy_(by_head[:, index])
    call.chunk_bwd_dbc(dB, x, dy, dh, C, for_B=True)
    call.chunk_bwd_dbc(dC, dy, x, h, B, for_B=False)


def ssm_varlen_update(
    y: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    states: Tensor,
    cu_seqlens: Tensor,
    state_indices: Tensor | None,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float | None,
) -> None:
    T, num_seqs = x.shape[1], cu_seqlens.shape[0] - 1
    if y.numel() == 0 or num_seqs == 0:
        y.zero_()
        return
    # Lengths are known only on the device. With no more tokens than sequences, they are most likely all 1.
    max_length = T if num_seqs >= T else LONG_SEQUENCE - 1
    skip, bias = (None if each is None else each[:, None] for each in (D, dt_bias))
    varlen = {"cu_seqlens": contiguous(cu_seqlens), "max_length": max_length, "dt_min": dt_min, "dt_max": dt_max}
    operands = (x, dt[..., None], A[:, None, None], B, C, states, skip, None, bias)
    _recurrent_update(y, *operands, dt_softplus, state_indices, num_seqs, varlen)
    if max_length < T:
        call = _Chunked(x, dt, A, B, C, D, dt_bias, None, cu_seqlens, dt_softplus, dt_min, dt_max, only_long=True)
        call.chunk_scan(call.x, call.B, states, y=y, ht=states, state_indices=state_indices)


def selective_state_update(
    y: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    state_batch_indices: Tensor | None,
) -> None:
    gate = None if z is None else z[:, None]
    operands = (x[:, None], dt[:, None], A, B[:, None], C[:, None], state, D, gate, dt_bias)
    no_varlen = dict.fromkeys(("cu_seqlens", "max_length", "dt_min", "dt_max"))
    _recurrent_update(y[:, None], *operands, dt_softplus, state_batch_indices, x.shape[0], no_varlen)


def _recurrent_update(
    y: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    states: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    state_indices: Tensor | None,
    num_seqs: int,
    varlen: dict[str, Any],
) -> None:
    gpu, (_, T, H, P), N = device_info(x.device), x.shape, B.shape[3]
    block_p, block_n = config.recurrent_tile(P, N)
    programs = num_seqs * H * ceil_div(P, block_p)
    by_channel = [(A, 1), (A, 2), (dt, 3), *([] if dt_bias is None else [(dt_bias, 1)])]
    launch(
        recurrent.recurrent_update,
        programs,
        x.device,
        **{name: _by_head(each) for name, each in (("y", y), ("x", x), ("dt", dt), ("B", B), ("C", C), ("z", z))},
        states=strided(states),
        A=strided(A),
        D=strided(D),
        dt_bias=strided(dt_bias),
        state_indices=contiguous(state_indices),
        num_seqs=num_seqs,
        num_slots=states.shape[0],
        T=T,
        H=H,
        G=H // B.shape[2],
        P=P,
        N=N,
        BLOCK_P=block_p,
        BLOCK_N=block_n,
        SOFTPLUS=dt_softplus,
        TIED=all(each.shape[axis] == 1 or each.stride(axis) == 0 for each, axis in by_channel),
        # Only programs that start before the last kernel ends have time to spare.
        PREFETCH=state_indices is None and programs <= 8 * gpu.num_sms,
        num_warps=4,
        **varlen,
        **pdl_options(gpu),
    )


class _Chunked:
    """A call whose tokens have their factors: all of them, or only those of an update's long sequences."""

    def __init__(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None,
        dt_bias: Tensor | None,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        dt_softplus: bool,
        dt_min: float,
        dt_max: float | None,
        only_long: bool = False,
    ) -> None:
        self.device, gpu, self.is_varlen = x.device, device_info(x.device), cu_seqlens is not None
        (self.batch, self.T, self.H, self.P), (self.groups, self.N) = x.shape, B.shape[2:]
        self.num_seqs = self.batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
        self.tiles = tiles = config.chunk_tiles(gpu, x.dtype, self.P, self.N)
        self.x, self.B, self.C = map(self.aligned, (x, B, C))
        self.D, self.only_long = contiguous(D), only_long
        self.wave = tiles.wave(gpu)
        self.num_chunks = self.num_seqs * ceil_div(self.T, tiles.block_t)
        if only_long:
            self.num_chunks = self.T // (tiles.block_t // 2)
        elif self.is_varlen and self.num_seqs:
            self.num_chunks = self.T // tiles.block_t + self.num_seqs

        precision = dot_precision(x.dtype)
        shape = (self.num_chunks, self.H, chunks.NUM_FACTORS.value, tiles.block_t)
        self.bounds: dict[str, Any] = {"cu_seqlens": contiguous(cu_seqlens), "num_seqs": self.num_seqs, "T": self.T}
        self.chunks = self.bounds | {
            "factors": empty(x, shape, torch.float64 if precision == "ieee" else torch.float32),
            "H": self.H,
            "BLOCK_T": tiles.block_t,
        }
        self.products = self.chunks | {
            "G": self.H // self.groups,
            "P": self.P,
            "N": self.N,
            "BLOCK_P": tiles.block_p,
            "BLOCK_N": tiles.block_n,
            "PRECISION": precision,
            "num_warps": tiles.num_warps,
        }
        self.steps = {
            "dt": _by_head(dt),
            "A": contiguous(A),
            "dt_bias": contiguous(dt_bias),
            "seq_idx": strided(seq_idx),
            "dt_min": dt_min,
            "dt_max": dt_max,
            "SOFTPLUS": dt_softplus,
        }
        launch(
            chunks.discretize,
            self.num_chunks * ceil_div(self.H, config.DISCRETIZED_HEADS),
            self.device,
            BLOCK_H=config.DISCRETIZED_HEADS,
            ONLY_LONG=only_long,
            num_warps=4,
            **self.steps,
            **self.chunks,
        )
        self._cut_into_segments()

    def aligned(self, tokens: Tensor) -> Tensor:
        """A copy costs less than the smaller tiles would, and keeps the results the same for every layout."""
        return empty(tokens).copy_(tokens) if self.tiles.uses_warpgroups and not tma_can_read(tokens) else tokens

    def _cut_into_segments(self) -> None:
        self.programs_per_segment = self.H * ceil_div(self.P, self.tiles.block_p)
        row_chunks = ceil_div(self.T, self.tiles.block_t)
        length = config.segment_chunks(self.wave, self.batch * self.programs_per_segment, row_chunks)
        per_row, cu_segments = max(ceil_div(row_chunks, length), 1), None
        self.has_cuts = per_row > 1
        self.num_segments = self.num_lanes = self.batch * per_row
        if self.is_varlen:
            most_seqs = min(self.num_seqs, self.T // LONG_SEQUENCE) if self.only_long else self.num_seqs
            self.num_segments = most_seqs + per_row - 1
            self.num_lanes = config.varlen_lanes(self.wave, self.programs_per_segment, self.num_segments)
            cu_segments = empty(self.x, (self.num_seqs + 1,), torch.int32)
            launch(
                scan.count_segments,
                1,
                self.device,
                cu_segments=cu_segments,
                segment_tokens=length * self.tiles.block_t,
                BLOCK_S=config.LISTED_SEQUENCES,
                ONLY_LONG=self.only_long,
                **self.bounds,
            )
        self.segments = {
            "cu_segments": cu_segments,
            "segment_chunks": length,
            "num_segments": self.num_segments,
            "num_lanes": self.num_lanes,
        }

    def chunk_scan(
        self,
        x: Tensor,
        B: Tensor,
        h0: Tensor | None,
        *,
        y: Tensor | None = None,
        h: Tensor | None = None,
        ht: Tensor | None = None,
        state_indices: Tensor | None = None,
        reverse: bool = False,
    ) -> None:
        shape = (self.num_segments, self.H, self.P, self.N)
        shared = self.products | self.segments
        shared |= {
            "added": empty(x, shape, torch.float32) if self.has_cuts else None,
            "added_decays": empty(x, shape[:2], torch.float32) if self.has_cuts else None,
            "h0": strided(h0),
            "x": self._rows(x, self.tiles.block_p),
            "B": self._rows(B, self.tiles.block_n),
            "state_indices": contiguous(state_indices),
            "num_slots": self.num_seqs if h0 is None else h0.shape[0],
            "ONLY_LONG": self.only_long,
            "REVERSE": reverse,
        }
        # Without C and the outputs, shared memory holds another stage.
        programs, stages = self.num_lanes * self.programs_per_segment, self.tiles.num_stages + 1
        if self.has_cuts:
            launch(scan.segment_states, programs, self.device, NUM_STAGES=stages, **shared)
        launch(
            scan.chunk_scan,
            programs,
            self.device,
            y=_by_head(y),
            h=strided(h),
            ht=strided(ht),
            C=None if y is None else self._rows(self.C, self.tiles.block_n),
            D=None if y is None else self.D,
            NUM_STAGES=stages if y is None else self.tiles.num_stages,
            **shared,
        )

    def chunk_bwd_dx(self, dx: Tensor, ddt: Tensor, dy: Tensor, dh: Tensor, h: Tensor) -> Tensor:
        """Returns each chunk's parts of the gradients of A, D and dt_bias."""
        head_grads = empty(dx, (self.num_chunks, self.H, 3), torch.float32)
        for target in (dx, ddt, head_grads) if self.is_varlen else ():
            target.zero_()
        launch(
            gradients.chunk_bwd_dx,
            self.num_chunks * self.H,
            self.device,
            dx=_by_head(dx),
            ddt=_by_head(ddt),
            head_grads=head_grads,
            dy=self._rows(dy, self.tiles.block_p),
            dh=self._states(dh),
            h=self._states(h),
            x=self._rows(self.x, self.tiles.block_p),
            B=self._rows(self.B, self.tiles.block_n),
            C=self._rows(self.C, self.tiles.block_n),
            D=self.D,
            num_stages=1,
            **self.steps,
            **self.products,
        )
        return head_grads

    def chunk_bwd_dbc(
        self, grad: Tensor, own: Tensor, others: Tensor, states: Tensor, partner: Tensor, for_B: bool
    ) -> None:
        summed_heads = config.summed_heads(self.wave, self.num_chunks * self.groups, self.H // self.groups)
        num_parts = self.H // summed_heads
        is_split = num_parts > self.groups
        parts = empty(grad, (self.batch, self.T, num_parts, self.N), torch.float32) if is_split else grad
        if self.is_varlen:
            parts.zero_()
        launch(
            gradients.chunk_bwd_dbc,
            self.num_chunks * num_parts,
            self.device,
            parts=_by_head(parts),
            own=self._rows(own, self.tiles.block_p),
            others=self._rows(others, self.tiles.block_p),
            states=self._states(states),
            partner=self._rows(partner, self.tiles.block_n),
            summed_heads=summed_heads,
            NUM_STAGES=self.tiles.num_stages + 1,
            FOR_B=for_B,
            **self.products,
        )
        if is_split:
            grad.copy_(parts.unflatten(2, (self.groups, -1)).sum(3))

    def _rows(self, tokens: Tensor, block_n: int) -> Any:
        """TMA would read on into the next varlen sequence, whose values may not even be finite."""
        by_tma = self.tiles.uses_warpgroups and not self.is_varlen and tokens.numel() > 0
        return tile_source(tokens.transpose(1, 2), self.tiles.block_t, block_n, by_tma)

    def _states(self, states: Tensor) -> Any:
        by_tma = self.tiles.uses_warpgroups and self.num_chunks > 0
        return tile_source(states, self.tiles.block_p, self.tiles.block_n, by_tma)


def _by_head(tokens: Tensor | None) -> Any:
    return None if tokens is None else strided(tokens.transpose(1, 2))
