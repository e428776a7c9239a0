"""Launches of the kernels that attend by warpgroups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from opweld.custom_ops.attention.flash import row_state
from opweld.custom_ops.attention.flash.call import Call, padded_width
from opweld.custom_ops.attention.flash.hopper import backward, config, forward, loader
from opweld.custom_ops.runtime.launch import contiguous, launch
from opweld.fake_impls.checks import empty

_ROWS = loader.ROWS.value
ROWS_PER_JOB = loader.GROUPS.value * _ROWS


def attend(outputs: tuple[Tensor, Tensor, Tensor], call: Call, q: Tensor, k: Tensor, v: Tensor) -> None:
    out, lse, shifted_lse = outputs
    plan, counter = config.forward_plan(call.problem), _counter(q)
    launch(loader.reset_counter, 1, q.device, counter=counter, num_warps=1)
    _launch(
        forward.forward_by_warpgroups,
        call,
        plan,
        q.shape[0] * q.shape[1] * call.count_tiles(q.shape[2], ROWS_PER_JOB),
        counter,
        out=call.target(out),
        lse=lse,
        shifted_lse=shifted_lse,
        q=_descriptor(call, q, _ROWS),
        k=_descriptor(call, k, plan.streamed),
        v=_descriptor(call, v, plan.streamed),
        sinks=contiguous(call.sinks),
        section=call.section,
    )


def prepare_backward(
    call: Call, state: Tensor, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, shifted_lse: Tensor
) -> tuple[Tensor, ...]:
    """Fills `state`. Returns a counter for each of the launches that follow, the queries' first."""
    (batch, heads, q_len, value_size), width = out.shape, padded_width(out.shape[3])
    counters = tuple(_counter(out) for _ in range(2 if config.values_plan(call.problem) is None else 3))
    rows = config.STATE_VALUES // width
    launch(
        row_state.prepare_backward,
        batch * heads * state.shape[3] // rows,
        out.device,
        state=state,
        counters=counters,
        grad_out=call.target(grad_out),
        grad_lse=contiguous(grad_lse),
        out=call.target(out),
        shifted_lse=contiguous(shifted_lse),
        bounds=call.arguments["bounds"],
        segments=call.segments,
        q_total=q_len,
        heads=heads,
        VALUE_SIZE=value_size,
        PADDED_VALUE=width,
        QUERIES=rows,
    )
    return counters


def differentiate_queries(
    grad_q: Tensor, call: Call, counter: Tensor, state: Tensor, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> None:
    plan = config.queries_plan(call.problem, _is_light(call))
    _differentiate(
        (grad_q, None),
        call,
        plan,
        counter,
        (q, grad_out),
        (k, v),
        state=state,
        streamed_state=None,
        share=1,
        section=call.section,
    )


def differentiate_keys(
    grad_k: Tensor,
    grad_v: Tensor,
    call: Call,
    counters: Sequence[Tensor],
    state: Tensor,
    section: int,
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> None:
    """The gradients have a head for each share of the query heads."""
    plan, values_plan = config.keys_plan(call.problem, _is_light(call)), config.values_plan(call.problem)
    launches = (
        [(plan, (grad_k, grad_v))] if values_plan is None else [(plan, (grad_k, None)), (values_plan, (None, grad_v))]
    )
    for (plan, grads), counter in zip(launches, counters, strict=True):
        rows = TensorDescriptor(state, [state.numel()], [1], [plan.streamed], NVMMASharedLayout(0, 32, rank=1))
        walk = {"share": q.shape[1] // grad_k.shape[1], "section": section}
        _differentiate(grads, call, plan, counter, (k, v), (q, grad_out), state=None, streamed_state=rows, **walk)


def _differentiate(
    grads: tuple[Tensor | None, Tensor | None],
    call: Call,
    plan: config.Plan,
    counter: Tensor,
    own: tuple[Tensor, Tensor],
    streamed: tuple[Tensor, Tensor],
    **arguments: Any,
) -> None:
    batch, heads, length, _ = next(grad for grad in grads if grad is not None).shape
    grad_first, grad_second = (None if grad is None else call.target(grad) for grad in grads)
    _launch(
        backward.backward_by_warpgroups,
        call,
        plan,
        batch * heads * call.count_tiles(length, ROWS_PER_JOB),
        counter,
        grad_first=grad_first,
        grad_second=grad_second,
        own_first=_descriptor(call, own[0], _ROWS),
        own_second=None if grad_first is None else _descriptor(call, own[1], _ROWS),
        streamed_first=_descriptor(call, streamed[0], plan.streamed),
        streamed_second=_descriptor(call, streamed[1], plan.streamed),
        scale=call.scale,
        **arguments,
    )


def _counter(like: Tensor) -> Tensor:
    return empty(like, (1,), torch.int32)


def _launch(kernel: Any, call: Call, plan: config.Plan, jobs: int, counter: Tensor, /, **arguments: Any) -> None:
    launch(
        kernel,
        min(jobs, call.problem.gpu.num_sms),
        counter.device,
        counter=counter,
        jobs=jobs,
        SLOTS=plan.slots,
        num_warps=4,
        **arguments,
        **{name: value for name, value in call.arguments.items() if name in kernel.arg_names},
    )


def _is_light(call: Call) -> bool:
    """A boolean mask is read in few tiles, where an additive one may be a bias."""
    return call.problem.mask_bytes <= 1 and all(
        call.arguments[name] is None for name in ("cap_scale", "slopes", "noise")
    )


def _descriptor(call: Call, tensor: Tensor, rows: int) -> TensorDescriptor:
    """Gluon's descriptors also say how a tile lies in shared memory."""
    plain = call.source(tensor, rows, padded_width(tensor.shape[3]), True)
    layout = NVMMASharedLayout(128, 16, rank=len(plain.shape))
    return TensorDescriptor(plain.base, plain.shape, plain.strides, plain.block_shape, layout)
