"""Attention, written out or through `scaled_dot_product_attention`, with repeated key and value heads undone."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch.fx import Node

from opweld.fake_impls import kv_cache as fake
from opweld.fake_impls.flash import MAX_HEAD_SIZE
from opweld.graph_passes import policy
from opweld.graph_passes.compat.torch_internals import is_sharded, symbols
from opweld.graph_passes.matching.calls import Call, parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import number, rounded
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.sharing import shared, shared_call
from opweld.graph_passes.matching.values import (
    at_most,
    dtype,
    hint,
    is_float,
    rank,
    same,
    same_sizes,
    scalar,
    shape,
    tensor,
)
from opweld.graph_passes.matching.views import Permuted, unrepeated
from opweld.graph_passes.rewrites.attention_masks import Mask, Window, check_masks, merge, split_heads
from opweld.graph_passes.rewrites.attention_steps import DROPOUT_VARIES, Attention, read_written_out
from opweld.graph_passes.rewrites.attention_windows import Masking, smallest_masking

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
    order, window = tuple(range(rank(call.node))), Window(bool(scalar(call["is_causal"])))
    return Attention(call.node, order, q, k, v, scale, masks, window, by_hand=False, dropout_p=dropout_p)


def without_repeats(k: Permuted, v: Permuted) -> tuple[Permuted, Permuted]:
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
    is_plain = not any(mask.has_finite_fill for mask in site.masks)
    trains = tensor(site.result).requires_grad or site.dropout_p > 0
    fits = at_most(site.q.shape[-2], policy.FEW_QUERIES) and _width(site) <= fake.MAX_HEAD_SIZE
    return fits and not trains and is_plain


def over_cache(site: Attention, q: Node, k: Node, v: Node, emit: Emitter, **rotary: Node) -> Node:
    options: dict[str, Any] = {"scale": site.scale, **site.window._asdict(), **rotary}
    if site.masks:
        options["mask"] = shared(emit, merge(emit, site.masks, site.folded_heads).mask)
    # The bounds only spare reads, and `visible_range` takes no DTensor.
    if site.masks and site.window == Window() and not is_sharded(tensor(q)):
        bounds = shared_call(emit, torch.ops.opweld.visible_range.default, options["mask"], emit.size(k, 2))
        options["starts"], options["lengths"] = emit.outputs(bounds)
    op = torch.ops.opweld.cache_attention.default
    return emit(op, q, k, v, softcap=site.softcap, sinks=emit.vector(site.sinks), **options)


def _over_tiles(site: Attention, q: Node, k: Node, v: Node, emit: Emitter) -> Node:
    mask = summary = fill = None
    if site.masks:
        mask, fill = merge(emit, site.masks, site.folded_heads)
        band = (emit.size(q, 2), emit.size(k, 2), *site.window)
        mask = shared(emit, mask)
        summary = shared_call(emit, torch.ops.opweld.summarize_mask.default, mask, *band, mask_fill=fill)
    operands = (q, k, v, mask, summary, emit.vector(site.sinks), site.scale, *site.window)
    options: dict[str, Any] = {"softcap": site.softcap, "mask_fill": fill}
    if site.dropout_p:
        options |= {"dropout_p": site.dropout_p, "noise": emit(torch.ops.opweld.dropout_noise.default, q, k)}
    return emit(torch.ops.opweld.flash_attention.default, *operands, **options)


def _by_our_kernel(site: Attention, q: Node, k: Node, v: Node, emit: Emitter) -> Node:
    return emit.outputs((over_cache if _splits_keys(site) else _over_tiles)(site, q, k, v, emit))[0]


def _by_torchs_kernel(site: Attention, q: Node, k: Node, v: Node, emit: Emitter) -> Node:
    mask = merge(emit, site.masks, site.folded_heads).mask if site.masks else None
    options = {"is_causal": site.window.causal, "scale": site.scale, "enable_gqa": not same(shape(q)[1], shape(k)[1])}
    return emit(F.scaled_dot_product_attention, q, k, v, mask, site.dropout_p, **options)


def _build(site: Attention, precision: torch.dtype, attend: Callable[..., Node], emit: Emitter) -> list[Node]:
    ndim = len(site.q.order)
    q, k, v = (split_heads(emit, x.build(emit, precision), site.folded_heads) for x in (site.q, site.k, site.v))
    out = attend(site, q, k, v, emit)
    if ndim < 4:
        out = emit("flatten", out, 0, 4 - ndim)
    return [emit.permute(out, site.result_order)]


def _mask_kind(site: Attention) -> Literal["none", "keys", "dense", "bias"]:
    if any(mask.fill is None and rank(mask.node) == 4 and -3 in mask.axes for mask in site.masks):
        return "bias"
    return "dense" if any(-2 in mask.axes for mask in site.masks) else "keys" if site.masks else "none"


def _fits_sdpa(site: Attention) -> bool:
    """Whether SDPA has a fused kernel for the site, which reads no mask or one row of it."""
    if site.softcap or site.sinks or site.window != Window(site.window.causal) or _width(site) > MAX_HEAD_SIZE:
        return False
    is_grouped = not same_sizes(site.q.shape[:-2], site.k.shape[:-2])
    if site.masks:
        pads = _mask_kind(site) == "keys" and all(mask.fill == -math.inf and -1 in mask.axes for mask in site.masks)
        return pads and not site.window.causal and not is_grouped
    # Only its flash kernels take grouped heads, and those are causal only on a square.
    is_square = same(site.q.shape[-2], site.k.shape[-2])
    return not is_grouped or (same(site.q.shape[-1], site.v.shape[-1]) and (is_square or not site.window.causal))


def _described(site: Attention, written: Attention) -> policy.AttentionSite:
    return policy.AttentionSite(
        heads=math.prod(map(hint, site.q.shape[:-2])),
        queries=hint(site.q.shape[-2]),
        keys=hint(site.k.shape[-2]),
        head_size=_width(site),
        causal=site.window.causal,
        mask=_mask_kind(site),
        varies=bool(symbols(site.q.shape[-2] + site.k.shape[-2])),
        trains=tensor(site.result).requires_grad,
        decodes=_splits_keys(site),
        by_hand=site.by_hand,
        had_mask=bool(written.masks),
        fits_sdpa=_fits_sdpa(site),
    )


def _read(anchor: Node, effects: Effects) -> Attention | None:
    if not (call := parse(anchor)):
        return None
    return _read_sdpa(call, effects) if call.name == _SDPA else read_written_out(call)


def read_decode_step(anchor: Node, effects: Effects) -> tuple[Attention, Node, torch.dtype] | None:
    """A site that `over_cache` can take, with the node to replace and the dtype to work in."""
    try:
        if not (site := _read(anchor, effects)):
            return None
        _check(site)
        check_masks(site.masks)
        return (site, *_precision(site)) if _splits_keys(site) else None
    except Decline:  # This rewrite gives the reason in its own turn.
        return None


def _match(anchor: Node, effects: Effects) -> Match | None:
    if not (written := _read(anchor, effects)):
        return None
    _check(written)
    k, v = without_repeats(written.k, written.v)
    # A decode step's mask is one row for each query already, and says which part of the cache to read.
    masking = Masking(written.masks, written.window)
    if not _splits_keys(written):
        masking = smallest_masking(masking, written.q.shape[-2], k.shape[-2], effects)
    site = replace(written, k=k, v=v, **masking._asdict())
    check_masks(site.masks)
    result, precision = _precision(site)
    described = _described(site, written)
    improves = described.fits_sdpa and (described.by_hand or described.had_mask)
    return Match(
        results=[result],
        inputs=[site.q.node, k.node, v.node, site.sinks, *(mask.node for mask in written.masks)],
        build=partial(_build, site, precision, _by_our_kernel),
        dtype=precision,
        features=(site.q.shape[-1], v.shape[-1], site.folded_heads),
        profit=partial(policy.attention, site=described),
        draws=site.dropout_p > 0,
        build_for_torch=partial(_build, site, precision, _by_torchs_kernel) if improves else None,
    )


REWRITE = Rewrite("attention", {_SDPA, "matmul", "einsum"}, _match)
