"""Launches of the gated delta rule's kernels, which see every tensor with its heads before its tokens."""

from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.common.tiles import tile_source, tma_can_read
from opweld.custom_ops.linear_attention.delta import chunks, config, gradients, recurrent, scans, unit_length
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.launch import ceil_div, contiguous, launch, power_of_two_above, strided
from opweld.custom_ops.runtime.precision import dot_precision
from opweld.fake_impls.checks import empty


def chunk_gated_delta_rule(
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    normalize: bool,
    cu_seqlens: Tensor | None,
) -> None:
    out, final_state = outputs
    if cu_seqlens is not None:
        out.zero_()
    if unit_length.is_needed(k, normalize):
        q, k, normalize = unit_length.forward(q), unit_length.forward(k), False
    call = _Chunked(q, k, v, g, beta, scale, normalize, cu_seqlens)
    call.scan_states(out, initial_state, final_state if output_final_state else None, None)


def chunk_gated_delta_rule_backward(
    outputs: tuple[Tensor, ...],
    grad: Tensor,
    grad_final_state: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    normalize: bool,
    cu_seqlens: Tensor | None,
) -> None:
    if not unit_length.is_needed(k, normalize):
        call = _Chunked(q, k, v, g, beta, scale, normalize, cu_seqlens)
        _differentiate(outputs, call, grad, grad_final_state, initial_state)
        return
    call = _Chunked(unit_length.forward(q), unit_length.forward(k), v, g, beta, scale, False, cu_seqlens)
    # These are yet to be divided by the lengths, so they may lie outside float16's range.
    grad_units = empty(q, dtype=torch.float32), empty(k, dtype=torch.float32)
    _differentiate((*grad_units, *outputs[2:]), call, grad, grad_final_state, initial_state)
    for grad_x, grad_unit, x in zip(outputs[:2], grad_units, (q, k), strict=True):
        unit_length.backward(grad_x, grad_unit, x)


def _differentiate(
    outputs: tuple[Tensor, ...],
    call: "_Chunked",
    grad: Tensor,
    grad_final_state: Tensor | None,
    initial_state: Tensor | None,
) -> None:
    """The chunks' states are computed again, since they take twice the memory of the values."""
    k, v = call.k, call.v
    if call.tiles.uses_warpgroups and not tma_can_read(grad):
        grad = empty(v).copy_(grad)
    corrections, grad_errors = empty(v), empty(v)
    dtype = config.stored_state_dtype(v.dtype, initial_state is not None and grad_final_state is not None)
    states, grad_states = (empty(v, (call.slots, call.heads, v.shape[3], k.shape[3]), dtype) for _ in range(2))
    call.scan_states(corrections, initial_state, None, states)
    grad_initial_state = None if initial_state is None else outputs[5]
    call.scan_gradients(grad_errors, grad_initial_state, grad_states, grad_final_state, grad)

    shared = call.group != 1
    by_head = [empty(x, (*v.shape[:3], k.shape[3])) if shared else x for x in outputs[:2]]
    targets = (*by_head, *outputs[2:5])
    if call.is_packed:
        for target in targets:
            target.zero_()
    call.token_gradients(targets, grad, grad_errors, grad_states, corrections, states)
    if shared:
        for total, parts in zip(outputs, by_head, strict=False):
            torch.sum(parts.unflatten(2, (k.shape[2], call.group)), 3, out=total)


def recurrent_gated_delta_rule(
    outputs: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    normalize: bool,
    cu_seqlens: Tensor | None,
) -> None:
    out, final_state = outputs
    if cu_seqlens is not None:
        out.zero_()
    call = _Call(q, k, v, g, beta, scale, normalize, cu_seqlens)
    call.step(out, initial_state, final_state if output_final_state else None, None, None)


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
    normalize: bool,
) -> None:
    _Call(q, k, v, g, beta, scale, normalize, None).step(out, states, states, state_indices, steps)


class _Call:
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        scale: float | None,
        normalize: bool,
        cu_seqlens: Tensor | None,
    ) -> None:
        self.q, self.k, self.v, self.device, self.gpu = q, k, v, v.device, device_info(v.device)
        batch, self.length, self.heads, self.value_size = v.shape
        self.sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
        self.is_packed, self.group, self.key_size = cu_seqlens is not None, self.heads // k.shape[2], k.shape[3]
        self.gates = {
            "g": _by_head(g),
            "beta": _by_head(beta),
            "scale": self.key_size**-0.5 if scale is None else scale,
            "NORMALIZE": normalize,
        }
        self.shared: dict[str, Any] = {
            "cu_seqlens": contiguous(cu_seqlens),
            "length": self.length,
            "heads": self.heads,
            "GROUP": self.group,
            "KEY_SIZE": self.key_size,
        }

    def shares(self, values: int) -> int:
        return self.sequences * self.heads * ceil_div(self.value_size, values)

    def step(
        self, out: Tensor, initial: Tensor | None, final: Tensor | None, indices: Tensor | None, steps: Tensor | None
    ) -> None:
        tiles = config.step_tiles(self.key_size)
        programs = self.shares(tiles.values)
        launch(
            recurrent.delta_steps,
            programs,
            self.device,
            out=_by_head(out),
            final_states=strided(final),
            initial_states=strided(initial),
            q=_by_head(self.q),
            k=_by_head(self.k),
            v=_by_head(self.v),
            state_indices=contiguous(indices),
            steps=contiguous(steps),
            pool_size=self.sequences if initial is None else initial.shape[0],
            VALUE_SIZE=self.value_size,
            KEYS=power_of_two_above(self.key_size),
            VALUES=tiles.values,
            # Only programs that start before the last kernel ends have time to spare.
            PREFETCH=initial is not None and indices is None and programs <= 8 * self.gpu.num_sms,
            num_warps=tiles.warps,
            **self.gates,
            **self.shared,
            **pdl_options(self.gpu),
        )


class _Chunked(_Call):
    """A call whose chunks have been solved."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        aligned = tma_can_read(self.q, self.k, self.v)
        self.tiles = config.chunk_tiles(self.gpu, self.v.dtype, self.key_size, self.value_size, aligned)
        chunk = self.tiles.tokens
        self.slots = self.sequences * ceil_div(self.length, chunk)
        if self.is_packed and self.sequences:
            self.slots = self.length // chunk + self.sequences
        self.shared |= {"CHUNK": chunk, "KEYS": self.tiles.keys, "PRECISION": dot_precision(self.v.dtype)}
        self.shared |= {name: self._rows(x, self.tiles.keys) for name, x in (("q", self.q), ("k", self.k))}
        inverses, scores = (empty(self.v, (self.slots, self.heads, chunk, chunk)) for _ in range(2))
        factors = empty(self.v, (self.slots, self.heads, chunks.FACTORS.value, chunk), torch.float32)
        carries = empty(self.v, (self.slots, self.heads), torch.float32)
        launch(
            chunks.solve_chunks,
            self.slots * self.heads,
            self.device,
            inverses=strided(inverses),
            scores=strided(scores),
            factors=factors,
            carries=carries,
            sequences=self.sequences,
            num_warps=4,
            **self.gates,
            **self.shared,
        )
        self.scanning = self.shared | {
            "inverses": self._tiles(inverses, chunk, chunk),
            "scores": self._tiles(scores, chunk, chunk),
            "factors": strided(factors),
            "carries": carries,
            "VALUE_SIZE": self.value_size,
            "VALUES": self.tiles.scan.values,
            "STAGES": self.tiles.scan.stages,
            "num_warps": self.tiles.scan.warps,
        }

    def scan_states(self, out: Tensor, initial: Tensor | None, final: Tensor | None, states: Tensor | None) -> None:
        launch(
            scans.scan_states,
            self.shares(self.tiles.scan.values),
            self.device,
            out=_by_head(out),
            final_states=strided(final),
            chunk_states=None if states is None else strided(states.mT),
            initial_states=strided(initial),
            v=self._rows(self.v, self.tiles.scan.values),
            **self.scanning,
        )

    def scan_gradients(
        self,
        grad_errors: Tensor,
        grad_initial: Tensor | None,
        grad_states: Tensor,
        grad_final: Tensor | None,
        grad: Tensor,
    ) -> None:
        launch(
            scans.scan_gradients,
            self.shares(self.tiles.scan.values),
            self.device,
            grad_errors=_by_head(grad_errors),
            grad_initial_states=strided(grad_initial),
            grad_chunk_states=strided(grad_states.mT),
            grad_final_states=strided(grad_final),
            grad=self._rows(grad, self.tiles.scan.values),
            **self.scanning,
        )

    def token_gradients(
        self,
        targets: tuple[Tensor, ...],
        grad: Tensor,
        grad_errors: Tensor,
        grad_states: Tensor,
        corrections: Tensor,
        states: Tensor,
    ) -> None:
        tiles = self.tiles.gradients
        launch(
            gradients.token_gradients,
            self.slots * self.heads,
            self.device,
            **{f"grad_{name}": _by_head(x) for name, x in zip(("q", "k", "v", "g", "beta"), targets, strict=True)},
            grad=self._rows(grad, tiles.values),
            grad_errors=self._rows(grad_errors, tiles.values),
            grad_chunk_states=self._tiles(grad_states, tiles.values, self.tiles.keys),
            corrections=self._rows(corrections, tiles.values),
            chunk_states=self._tiles(states, tiles.values, self.tiles.keys),
            v=self._rows(self.v, tiles.values),
            sequences=self.sequences,
            VALUE_SIZE=self.value_size,
            VALUES=tiles.values,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **self.gates,
            **self.shared,
        )

    def _rows(self, tokens: Tensor, channels: int) -> Any:
        """TMA would read on into the next packed sequence, whose values may not even be finite."""
        by_head = tokens.transpose(1, 2)
        return strided(by_head) if self.is_packed else self._tiles(by_head, self.tiles.tokens, channels)

    def _tiles(self, tensor: Tensor, rows: int, columns: int) -> Any:
        return tile_source(tensor, rows, columns, self.tiles.uses_warpgroups)


def _by_head(tokens: Tensor) -> Any:
    return strided(tokens.transpose(1, 2))
