"""Launches of the kernels that attend by warpgroups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from opweld.custom_ops.attention.flash.call import Call, bytes_per_head, mask_argument, padded_width
from opweld.custom_ops.attention.flash.config import l2_swizzle_heads
from opweld.custom_ops.attention.flash.hopper import backward, config, forward, narrow, producer
from opweld.custom_ops.common.hopper.descriptors import descriptor, with_layout
from opweld.custom_ops.common.hopper.wgmma import WGMMA_M
from opweld.custom_ops.common.pdl import pdl_options
from opweld.custom_ops.runtime.launch import contiguous, launch
from opweld.fake_impls import flash as fake
from opweld.fake_impls.checks import empty

_REGISTERS_OF_AN_SM = 65536
_WGMMA_M = WGMMA_M.value
_ROW_STATE = NVMMASharedLayout(0, 32, rank=1)
ROWS_PER_TILE = producer.NUM_CONSUMERS.value * _WGMMA_M


def attend(outputs: tuple[Tensor, Tensor, Tensor], call: Call, q: Tensor, k: Tensor, v: Tensor) -> None:
    tiles = config.forward_tiles(call.problem)
    total_tiles = q.shape[0] * q.shape[1] * call.count_tiles(q.shape[2], ROWS_PER_TILE)
    _launch(
        forward.forward_by_warpgroups,
        call,
        total_tiles,
        counter=_zeroed_counter(q, total_tiles > call.problem.gpu.num_sms),
        l2_swizzle=call.l2_swizzle,
        IS_LOCAL=call.is_local,
        STAGES=tiles.stages,
        **_forward_arguments(outputs, call, (q, k, v), _WGMMA_M, tiles.streamed),
    )


def attend_with_narrow_heads(
    outputs: tuple[Tensor, Tensor, Tensor], call: Call, tiles: config.NarrowTiles, q: Tensor, k: Tensor, v: Tensor
) -> None:
    gpu, total_tiles = call.problem.gpu, q.shape[0] * q.shape[1] * call.count_tiles(q.shape[2], tiles.block_m)
    are_uneven = call.is_local or call.mask is not None or call.segments is not None
    num_warps, bias = tiles.block_m // 16, config.bias_of(call)
    arguments = _forward_arguments(outputs, call, (q, k, v), tiles.block_m, tiles.block_n)
    _launch(
        narrow.forward_of_narrow_heads,
        call,
        total_tiles,
        tiles.programs_per_sm,
        counter=_zeroed_counter(q, total_tiles > gpu.num_sms * tiles.programs_per_sm) if are_uneven else None,
        l2_swizzle=call.l2_swizzle if call.is_local else None,
        IS_PLAIN=config.is_plain(call),
        num_warps=num_warps,
        maxnreg=min(_REGISTERS_OF_AN_SM // (32 * num_warps * tiles.programs_per_sm), 255) // 8 * 8,
        bias=None if bias is None else descriptor(bias, tiles.block_m, tiles.block_n),
        sharers=len(q) if bias is not None and len(bias) < len(q) and bias.shape[1] > 1 else None,
        BIAS_HIDES_ALL=bias is not None and not call.is_local and k.shape[2] % fake.SUMMARY_BLOCK == 0,
        **(arguments if bias is None else arguments | {"mask": None}),
        **pdl_options(gpu),
    )


def _forward_arguments(
    outputs: tuple[Tensor, Tensor, Tensor], call: Call, operands: tuple[Tensor, ...], block_m: int, block_n: int
) -> dict[str, Any]:
    (out, lse, shifted_lse), (q, k, v), mask = outputs, operands, call.mask
    if mask is not None and not call.reads_dense_mask:
        mask = mask[:, :, 0]
    return {
        "out": call.target(out),
        "lse": lse,
        "shifted_lse": shifted_lse,
        "q": _descriptor(call, q, block_m),
        "k": _descriptor(call, k, block_n),
        "v": _descriptor(call, v, block_n),
        "mask": mask_argument(mask, k.shape[2]),
        "sinks": contiguous(call.sinks),
    }


def differentiate_queries(
    grad_q: Tensor, call: Call, counter: Tensor, state: Tensor, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> None:
    tiles = config.dq_tiles(call.problem, config.is_light(call))
    _differentiate(
        (grad_q, None),
        call,
        tiles,
        counter,
        (q, grad_out),
        (k, v),
        q.shape[0] * q.shape[1],
        state=state,
        streamed_state=None,
        saved=None,
        first_split=0,
        heads_per_split=1,
        l2_swizzle=call.l2_swizzle,
    )


def differentiate_keys(
    grads: Sequence[Tensor],
    call: Call,
    counters: Sequence[Tensor],
    state: Tensor,
    heads: range,
    saved: Tensor | None,
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> None:
    """For some query `heads`, counted across the batch. The gradients have a head for each split of those."""
    (grad_k, grad_v), dv_tiles = grads, config.dv_tiles(call.problem)
    tiles, heads_per_split = config.dk_tiles(call.problem, config.is_light(call)), q.shape[1] // grad_k.shape[1]
    launches = (
        [(tiles, (grad_k, grad_v))] if dv_tiles is None else [(tiles, (grad_k, None)), (dv_tiles, (None, grad_v))]
    )
    for (tiles, targets), counter in zip(launches, counters, strict=True):
        _differentiate(
            targets,
            call,
            tiles,
            counter,
            (k, v),
            (q, grad_out),
            len(heads) // heads_per_split,
            state=None,
            streamed_state=TensorDescriptor(state, [state.numel()], [1], [tiles.streamed], _ROW_STATE),
            saved=None if targets[0] is None else saved,
            first_split=heads.start // heads_per_split,
            heads_per_split=heads_per_split,
            l2_swizzle=l2_swizzle_heads(call.problem.gpu, bytes_per_head(q, grad_out), 1),
        )


def _differentiate(
    grads: tuple[Tensor | None, Tensor | None],
    call: Call,
    tiles: config.Tiles,
    counter: Tensor,
    own: tuple[Tensor, Tensor],
    streamed: tuple[Tensor, Tensor],
    heads: int,
    **arguments: Any,
) -> None:
    grad_first, grad_second = (None if grad is None else call.target(grad) for grad in grads)
    _launch(
        backward.backward_by_warpgroups,
        call,
        heads * call.count_tiles(own[0].shape[2], ROWS_PER_TILE),
        counter=counter,
        STAGES=tiles.stages,
        grad_first=grad_first,
        grad_second=grad_second,
        own_first=_descriptor(call, own[0], _WGMMA_M),
        own_second=None if grad_first is None else _descriptor(call, own[1], _WGMMA_M),
        streamed_first=_descriptor(call, streamed[0], tiles.streamed),
        streamed_second=_descriptor(call, streamed[1], tiles.streamed),
        scale=call.scale,
        **arguments,
    )


def _zeroed_counter(like: Tensor, is_read: bool) -> Tensor:
    counter = empty(like, (1,), torch.int32)
    launch(producer.reset_counter, int(is_read), like.device, counter=counter, num_warps=1)
    return counter


def _launch(kernel: Any, call: Call, total_tiles: int, programs_per_sm: int = 1, /, **arguments: Any) -> None:
    shared = {name: value for name, value in call.arguments.items() if name in kernel.arg_names}
    programs = min(total_tiles, call.problem.gpu.num_sms * programs_per_sm)
    launch(kernel, programs, call.device, **{"total_tiles": total_tiles, "num_warps": 4, **shared, **arguments})


def _descriptor(call: Call, tensor: Tensor, rows: int) -> TensorDescriptor:
    return with_layout(call.source(tensor, rows, padded_width(tensor.shape[3]), True))
