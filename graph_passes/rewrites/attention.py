"""Attention, written out or through `scaled_dot_product_attention`, with repeated key and value heads undone."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from opweld.fake_impls import kv_cache as fake
from opweld.fake_impls.flash import MAX_HEAD_SIZE
from opweld.graph_passes import policy
from opweld.graph_passes.compat.torch_internals import is_sharded
from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import number, rounded
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.sharing import shared, shared_call
from opweld.graph_passes.matching.values import at_most, dtype, hint, is_float, rank, same, scalar, shape, tensor
from opweld.graph_passes.matching.views import Permuted, unrepeated
from opweld.graph_passes.rewrites.attention_masks import Mask, check_masks, merge, split_heads
from opweld.graph_passes.rewrites.attention_steps import DROPOUT_VARIES, Attention, read_written_out

_SDPA = "scaled_dot_product_attention"


def _read_sdpa(call: Call, effects: Effects) -> Attention:
    if not is_float(call.node):
        raise Decline("it works on nested tensors")
    if (dropout_p := number(call["dropout_p"])) is None:
        raise Decline(DROPOUT_VARIES)
    q, k, v = (Permuted.of(call[name]) for name in ("query", "key", "value"))
    scale = 1 / math.sqrt(max(hint(q.shape[-1]), 1)) if call["scale"] is None else number(call["scale"])
    if scale is None:
        raise Decline("its scale is not a constant")
    masks = []
    if (mask := call["attn_mask"]) is not None:
        # Autocast rounds an additive mask too, which turns float32's minimum into -inf.
        autocast = tensor(mask).device.type in effects.autocast_devices(call.node)
        rounding = dtype(call.node) if autocast else None
        additive = is_float(mask)
        masks.append(
            Mask.additive(mask, call.node, rounding) if additive else Mask.boolean(mask, call.node, keeps=True)
        )
    order, causal = tuple(range(rank(call.node))), bool(scalar(call["is_causal"]))
    return Attention(call.node, order, q, k, v, scale, masks, causal, by_hand=False, dropout_p=dropout_p)


def _without_repeats(k: Permuted, v: Permuted) -> tuple[Permuted, Permuted]:
    """The op maps query heads to shared key and value heads itself."""
    distinct = []
    for operand in (k, v):
        original = unrepeated(operand.node, operand.order[1]) if len(operand.order) == 4 else None
        distinct.append(Permuted.of(original, operand.order) if original else operand)
    return (distinct[0], distinct[1]) if same(distinct[0].shape[1], distinct[1].shape[1]) else (k, v)


def _check(site: Attention) -> None:
    ranks = {len(operand.order) for operand in (site.q, site.k, site.v)}
    if len(ranks) > 1 or not ranks <= {2, 3, 4}:
        raise Decline("its query, key and value are not all 2-D, all 3-D or all 4-D")
    if not 0 < site.scale < math.inf or site.softcap < 0:
        raise Decline("its scale is not positive")
    check_masks(site.masks)


def _precision(site: Attention) -> tuple[Node, torch.dtype]:
    """The node to replace and the dtype to work in. Operands that were upcast for accuracy need not be."""
    stored = {dtype(operand.node) for operand in (site.q, site.k, site.v)}
    result = rounded(site.result)
    if stored == {dtype(result)}:
        return result, dtype(result)
    working = dtype(site.result)
    if site.score_dtype not in (None, working) and {dtype(site.q.node), dtype(site.k.node)} != {working}:
        raise Decline(f"its query and key are multiplied in {site.score_dtype}, and its value in {working}")
    return site.result, working


def _width(site: Attention) -> int:
    return max(hint(site.q.shape[-1]), hint(site.v.shape[-1]))


def _splits_keys(site: Attention) -> bool:
    """Few queries leave most of the GPU idle unless the keys are split among programs."""
    # That op hides a key only under -inf. A NaN would get through a finite fill that is merged into a bias.
    is_plain = {mask.fill for mask in site.masks} <= {None, -math.inf}
    trains = tensor(site.result).requires_grad or site.dropout_p > 0
    fits = at_most(site.q.shape[-2], policy.FEW_QUERIES) and _width(site) <= fake.MAX_HEAD_SIZE
    return fits and not trains and is_plain


def _over_cache(site: Attention, q: Node, k: Node, v: Node, emit: Emitter) -> Node:
    options: dict[str, Any] = {"scale": site.scale, "causal": site.causal, "bottom_right": False}
    if site.masks:
        options["mask"] = shared(emit, merge(emit, site.masks, site.folded_heads)[0])
    # The bounds only spare reads, and `visible_range` takes no DTensor.
    if site.masks and not site.causal and not is_sharded(tensor(q)):
        bounds = shared_call(emit, torch.ops.opweld.visible_range.default, options["mask"], emit.size(k, 2))
        options["starts"], options["lengths"] = emit.outputs(bounds)
    op = torch.ops.opweld.cache_attention.default
    return emit(op, q, k, v, softcap=site.softcap, sinks=emit.vector(site.sinks), **options)


def _over_tiles(site: Attention, q: Node, k: Node, v: Node, emit: Emitter) -> Node:
    mask = summary = fill = None
    if site.masks:
        mask, fill = merge(emit, site.masks, site.folded_heads)
        band = (emit.size(q, 2), emit.size(k, 2), site.causal)
        mask = shared(emit, mask)
        summary = shared_call(emit, torch.ops.opweld.summarize_mask.default, mask, *band, mask_fill=fill)
    operands = (q, k, v, mask, summary, emit.vector(site.sinks), site.scale, site.causal)
    options: dict[str, Any] = {"softcap": site.softcap, "mask_fill": fill}
    if site.dropout_p:
        options |= {"dropout_p": site.dropout_p, "noise": emit(torch.ops.opweld.dropout_noise.default, q, k)}
    return emit(torch.ops.opweld.flash_attention.default, *operands, **options)


def _build(site: Attention, precision: torch.dtype, emit: Emitter) -> list[Node]:
    ndim = len(site.q.order)
    q, k, v = (split_heads(emit, x.build(emit, precision), site.folded_heads) for x in (site.q, site.k, site.v))
    out = emit.outputs((_over_cache if _splits_keys(site) else _over_tiles)(site, q, k, v, emit))[0]
    if ndim < 4:
        out = emit("flatten", out, 0, 4 - ndim)
    return [emit.permute(out, site.result_order)]


def _profit(site: Attention) -> policy.Rule:
    by_tiles = not _splits_keys(site)
    by_head = (mask.node for mask in site.masks if rank(mask.node) == 4 and hint(shape(mask.node)[1]) > 1)
    return partial(
        policy.attention,
        by_hand=site.by_hand,
        masked=bool(site.masks),
        biased=by_tiles and any(map(is_float, by_head)),
        wide=by_tiles and _width(site) > MAX_HEAD_SIZE,
        trains=tensor(site.result).requires_grad,
    )


def _match(anchor: Node, effects: Effects) -> Match | None:
    call = parse(anchor)
    site = call and (_read_sdpa(call, effects) if call.name == _SDPA else read_written_out(call))
    if not site:
        return None
    _check(site)
    k, v = _without_repeats(site.k, site.v)
    site = replace(site, k=k, v=v)
    result, precision = _precision(site)
    return Match(
        results=[result],
        inputs=[site.q.node, k.node, v.node, site.sinks, *(mask.node for mask in site.masks)],
        build=partial(_build, site, precision),
        dtype=precision,
        features=(site.q.shape[-1], v.shape[-1], site.folded_heads),
        profit=_profit(site),
        draws=site.dropout_p > 0,
    )


REWRITE = Rewrite("attention", {_SDPA, "matmul", "einsum"}, _match)
