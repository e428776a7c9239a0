"""Routing: scores, the choice of experts and their weights in one launch, a warp for each token."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from opweld.custom_ops.common.numerics import INFINITY, softplus
from opweld.custom_ops.common.pdl import gdc_wait_and_launch, pdl_options
from opweld.custom_ops.common.tiles import address_2d, load_float
from opweld.custom_ops.runtime.devices import device_info
from opweld.custom_ops.runtime.interpreter_internals import interpreted_as
from opweld.custom_ops.runtime.launch import contiguous, launch, power_of_two_above, strided

_LOWEST_RANK = tl.constexpr(-(2**63))
_LARGEST_INT32 = tl.constexpr(2**31 - 1)


@interpreted_as(softplus)
@triton.jit
def _softplus_as_torch(x: tl.tensor) -> tl.tensor:
    """With torch's own roundings, which decide between nearly equal logits. libdevice would flush the smallest to 0."""
    return tl.where(x > 20, x, tl.where(x < -20, tl.exp(x), libdevice.log1p(libdevice.exp(x))))


@triton.jit
def _score(logits: tl.tensor, row: tl.tensor, present: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """Scores of some of a token's logits. The softmax needs the whole `row` too."""
    if SCORE == "softmax":
        row_max = tl.max(tl.where(present, row, -INFINITY))
        scores = tl.exp(logits - row_max) / tl.sum(tl.where(present, tl.exp(row - row_max), 0.0))
    elif SCORE == "sigmoid":
        scores = tl.sigmoid(logits)
    elif SCORE == "sqrt_softplus":
        scores = tl.sqrt_rn(_softplus_as_torch(logits))
    else:
        scores = logits
    return scores


@triton.jit
def _weigh(picked: tl.tensor, known: tl.tensor, row: tl.tensor, present: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """The weights of the `picked` logits, before they are renormalised and scaled."""
    if SCORE == "chosen_softmax":
        weights = _score(picked, picked, known, "softmax")
    else:
        weights = _score(picked, row, present, SCORE)
    return tl.where(known, weights, 0.0)


@triton.jit
def _rank(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Distinct integers that order like the values, with NaN first, as in torch, and ties going to the lower index."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    ordered = tl.where(values != values, _LARGEST_INT32, tl.where(bits < 0, bits ^ _LARGEST_INT32, bits))
    return (ordered.to(tl.int64) << 32) | (_LARGEST_INT32 - index)


@triton.jit
def _drop_groups(
    choice: tl.tensor,
    present: tl.tensor,
    group_fill: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SCORE: tl.constexpr,
) -> tl.tensor:
    members = tl.where(present, choice, -INFINITY)
    ratings, best = tl.max(members, 1, return_indices=True)
    if GROUP_SCORE == "top2_sum":
        ratings += tl.max(tl.where(tl.arange(0, choice.shape[1])[None, :] == best[:, None], -INFINITY, members), 1)
    # A GPU's maximum passes over a NaN, which would hide it in a dropped group. torch's ranks it first.
    ratings += tl.sum(tl.where(members != members, members, 0.0), 1)
    groups = tl.arange(0, choice.shape[0])
    ranks = tl.where(groups < GROUPS, _rank(ratings, groups), _LOWEST_RANK)
    better = tl.sum((ranks[None, :] > ranks[:, None]).to(tl.int32), 1, keep_dims=True)
    return tl.where(better < TOP_GROUPS, choice, group_fill)


@triton.jit
def _route(
    weights: tl.tensor,
    chosen: tl.tensor,
    logits: tl.tuple,
    bias: tl.tensor,
    ids: tl.tuple,
    group_fill: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SCORE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    USE_GDC: tl.constexpr,
) -> None:
    gdc_wait_and_launch(USE_GDC)
    token, slots = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    groups, members = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_MEMBERS)[None, :]
    experts, present = groups * (EXPERTS // GROUPS) + members, (groups < GROUPS) & (members < EXPERTS // GROUPS)
    row = load_float(address_2d(logits, token, experts), present)

    if ids is None:
        choice = _score(row, row, present, SCORE)
        if bias is not None:
            choice += load_float(bias + experts, present)
        if TOP_GROUPS < GROUPS:
            choice = _drop_groups(choice, present, group_fill, GROUPS, TOP_GROUPS, GROUP_SCORE)
        ranks = tl.where(present, _rank(choice, experts), _LOWEST_RANK)
        picks = tl.full((SLOTS,), -1, tl.int32)
        for slot in range(TOP_K):
            best = tl.max(ranks)
            picks = tl.where(slots == slot, _LARGEST_INT32 - (best & _LARGEST_INT32).to(tl.int32), picks)
            ranks = tl.where(ranks == best, _LOWEST_RANK, ranks)
    else:
        given = tl.load(address_2d(ids, token, slots), slots < TOP_K, -1)
        picks = tl.where((given >= 0) & (given < EXPERTS), given, -1).to(tl.int32)

    picked = _weigh(load_float(address_2d(logits, token, picks), picks >= 0), picks >= 0, row, present, SCORE)
    if RENORMALIZE:
        picked /= tl.sum(picked) + eps
    tl.store(weights + token * TOP_K + slots, picked * scale, slots < TOP_K)
    tl.store(chosen + token * TOP_K + slots, picks, slots < TOP_K)


@triton.jit
def _route_backward(
    grad_logits: tl.tensor,
    grad_weights: tl.tuple,
    logits: tl.tuple,
    ids: tl.tuple,
    scale: tl.tensor,
    eps: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    token, slots, experts = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS), tl.arange(0, PADDED_EXPERTS)
    present = experts < EXPERTS
    row = load_float(address_2d(logits, token, experts), present)
    picks = tl.load(address_2d(ids, token, slots), slots < TOP_K, -1)
    known = (picks >= 0) & (picks < EXPERTS)
    picked_logits = load_float(address_2d(logits, token, picks), known)
    picked = _weigh(picked_logits, known, row, present, SCORE)

    grads = load_float(address_2d(grad_weights, token, slots), known) * scale
    if RENORMALIZE:
        total = tl.sum(picked) + eps
        grads = (grads - tl.sum(grads * (picked / total))) / total
    if SCORE == "softmax":
        grads *= picked
    elif SCORE == "sigmoid":
        grads *= picked * (1 - picked)
    elif SCORE == "sqrt_softplus":
        grads *= tl.sigmoid(picked_logits) / (2 * picked)
    else:
        grads = picked * (grads - tl.sum(grads * picked))
    grads = tl.where(known, grads, 0.0)

    result = tl.zeros((PADDED_EXPERTS,), tl.float32)
    if SCORE == "softmax":
        result -= _score(row, row, present, SCORE) * tl.sum(grads)
    for slot in range(TOP_K):
        is_pick = experts == tl.load(address_2d(ids, token, slot))
        result += tl.where(is_pick, tl.sum(tl.where(slots == slot, grads, 0.0)), 0.0)
    tl.store(grad_logits + token * EXPERTS + experts, result, present)


def moe_route(
    outputs: tuple[Tensor, Tensor],
    logits: Tensor,
    top_k: int,
    score: str,
    renormalize: bool,
    bias: Tensor | None,
    groups: int,
    top_groups: int,
    group_score: str,
    group_fill: float | None,
    scale: float,
    eps: float,
    ids: Tensor | None,
) -> None:
    tokens, experts = logits.shape
    launch(
        _route,
        tokens,
        logits.device,
        weights=outputs[0],
        chosen=outputs[1],
        logits=strided(logits),
        bias=contiguous(bias),
        ids=strided(ids),
        group_fill=float("-inf") if group_fill is None else group_fill,
        scale=scale,
        eps=eps,
        EXPERTS=experts,
        TOP_K=top_k,
        SLOTS=power_of_two_above(top_k),
        SCORE=score,
        RENORMALIZE=renormalize,
        GROUPS=groups,
        TOP_GROUPS=top_groups,
        GROUP_SCORE=group_score,
        PADDED_GROUPS=power_of_two_above(groups),
        PADDED_MEMBERS=power_of_two_above(experts // groups),
        **pdl_options(device_info(logits.device)),
        num_warps=_warps(experts),
    )


def moe_route_backward(
    grad_logits: Tensor,
    grad_weights: Tensor,
    logits: Tensor,
    ids: Tensor,
    score: str,
    renormalize: bool,
    scale: float,
    eps: float,
) -> None:
    tokens, experts = logits.shape
    launch(
        _route_backward,
        tokens,
        logits.device,
        grad_logits=grad_logits,
        grad_weights=strided(grad_weights),
        logits=strided(logits),
        ids=strided(ids),
        scale=scale,
        eps=eps,
        EXPERTS=experts,
        PADDED_EXPERTS=power_of_two_above(experts),
        TOP_K=ids.shape[1],
        SLOTS=power_of_two_above(ids.shape[1]),
        SCORE=score,
        RENORMALIZE=renormalize,
        num_warps=_warps(experts),
    )


def _warps(experts: int) -> int:
    """One warp reduces by shuffles alone, so more are used only when its registers would not hold the row."""
    return 1 if experts <= 512 else 4
