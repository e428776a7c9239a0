"""A decode step of multi-head latent attention (MLA), on the latents as they are cached.

A model expands all its latents `c` into keys `[c @ Wk.T | rotary]` and values `c @ Wv.T`, with two matrices for each
head. Products are associative, so `Wk` can be absorbed into the few queries, and `Wv` applied to their results.
"""

import operator
from functools import partial

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import opweld_op
from opweld.graph_passes.matching.effects import Effects, named_arguments, nodes_in
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Match
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.sharing import shared, shared_call
from opweld.graph_passes.matching.values import (
    Size,
    at_most,
    dtype,
    hint,
    is_float,
    same,
    shape,
    tensor,
    value,
)
from opweld.graph_passes.matching.views import Permuted
from opweld.graph_passes.rewrites import attention
from opweld.graph_passes.rewrites.attention_masks import Mask, Window, merge
from opweld.graph_passes.rewrites.attention_steps import Attention
from opweld.graph_passes.rewrites.expansions import Expansion

_CALL = "cache_attention"
_OBSTACLES = ("block_table", "k_scales", "alibi_slopes", "q_lengths", "q_rope")


def _build(site: Attention, expansion: Expansion, precision: torch.dtype, emit: Emitter) -> list[Node]:
    attend = partial(_by_mla_decode if _fits_mla_decode(site) else _by_cache_attention, site, emit)
    return [emit.permute(expansion.absorbed(emit, site.q.build(emit, precision), attend), site.result_order)]


def _fits_mla_decode(site: Attention) -> bool:
    only_hides = all(mask.fill is not None and -3 not in mask.axes for mask in site.masks)
    return only_hides and site.window._replace(bottom_right=False) == Window() and not (site.softcap or site.sinks)


def _by_cache_attention(
    site: Attention, emit: Emitter, q_nope: Node, q_rope: Node, latents: Node, rotary: Node
) -> Node:
    """It has every option, but reads each latent twice, and for fewer heads at once."""
    call = attention.over_cache(site, q_nope, latents, latents, emit, q_rope=q_rope, k_rope_cache=rotary)
    return emit.outputs(call)[0]


def _by_mla_decode(site: Attention, emit: Emitter, q_nope: Node, q_rope: Node, latents: Node, rotary: Node) -> Node:
    """The op has a row for each token of the batch."""
    once, batch, queries = partial(shared_call, emit), emit.size(q_nope, 0), emit.size(q_nope, 2)
    options: dict[str, Node] = {}
    if site.masks:
        mask, keys = shared(emit, merge(emit, site.masks, 1).mask), emit.size(latents, 2)
        options["mask"] = once("flatten", once("expand", mask, (batch, 1, queries, keys)), 0, 2)
        by_token = once(operator.getitem, options["mask"], (slice(None), None, None))
        bounds = once(torch.ops.opweld.visible_range.default, by_token, keys)
        options["kv_starts"], options["kv_seqlens"] = emit.outputs(bounds)
    if not same(shape(q_nope)[2], 1):
        sequences = once(torch.arange, batch, device=tensor(q_nope).device)
        options["cache_batch_idx"] = shared(emit, once("repeat_interleave", sequences, queries))
    rows = (emit("flatten", emit("transpose", x, 1, 2), 0, 1) for x in (q_nope, q_rope))
    caches = (emit("transpose", x, 1, 2) for x in (latents, rotary))
    out = emit.outputs(emit(torch.ops.opweld.mla_decode.default, *rows, *caches, site.scale, **options))[0]
    return emit("transpose", emit("unflatten", out, 0, (batch, queries)), 1, 2)


def _read_call(node: Node) -> tuple[Attention, Node, torch.dtype] | None:
    """A call of `cache_attention` on whole tensors, such as `attn_implementation="opweld"` makes."""
    given, used = named_arguments(node), [user for user in node.users if user.users]
    if len(used) != 1 or used[0].target is not operator.getitem or used[0].args[1] != 0:
        return None
    window = Window(causal=True, bottom_right=True)._replace(
        **{name: given[name] for name in given.keys() & Window._fields}
    )
    result, mask, scale, softcap = used[0], given.get("mask"), given.get("scale"), given.get("softcap", 0.0)
    if nodes_in((window, scale, softcap)) or any(given.get(name) is not None for name in _OBSTACLES):
        return None
    q, k, v = (Permuted.of(given[name]) for name in ("q", "k_cache", "v_cache"))
    if not _reads_all_that_it_sees(given, window, k.shape[2]) or not at_most(q.shape[2], policy.FEW_QUERIES):
        return None
    site = Attention(result, (0, 1, 2, 3), q, k, v, hint(q.shape[3]) ** -0.5 if scale is None else scale, window=window)
    if mask is not None:
        site.masks = [Mask.additive(mask, result) if is_float(mask) else Mask.boolean(mask, result, keeps=True)]
    site.softcap, site.sinks = softcap, given.get("sinks")
    return site, result, dtype(result)


def _reads_all_that_it_sees(given: dict[str, Node], window: Window, keys: Size) -> bool:
    """Whether the call has no bounds but those of its own mask."""
    bounds = [given.get("starts"), given.get("lengths")]
    if bounds == [None, None]:
        return True
    if window != Window() or not all(each is not None and each.target is operator.getitem for each in bounds):
        return False
    (call, first), (other, second) = (each.args for each in bounds if each is not None)
    if not isinstance(call, Node) or opweld_op(call) != "visible_range" or (other, first, second) != (call, 0, 1):
        return False
    arguments = named_arguments(call)
    return arguments["mask"] is given.get("mask") and same(value(arguments["k_len"]), keys)


def _match(anchor: Node, effects: Effects) -> Match | None:
    read = _read_call(anchor) if opweld_op(anchor) == _CALL else attention.read_decode_step(anchor, effects)
    if not read:
        return None
    site, result, precision = read
    q, k, v = site.q, site.k, site.v
    is_cached = len(k.order) == 4 and not same(q.shape[2], k.shape[2])
    if not is_cached or same(k.shape[1], 1) or not (expansion := Expansion.of(q, k, v, effects)):
        return None
    return Match(
        results=[result],
        inputs=[q.node, site.sinks, *(mask.node for mask in site.masks), *expansion.inputs],
        build=partial(_build, site, expansion, precision),
        dtype=precision,
        features=(q.shape[1], q.shape[3], v.shape[3], *expansion.widths),
        profit=partial(policy.latent_attention, queries=hint(q.shape[2]), keys=hint(k.shape[2])),
        any_size=[call for bound in anchor.all_input_nodes for call in _range_behind(bound)],
    )


def _range_behind(node: Node) -> list[Node]:
    return [operand for operand in node.all_input_nodes if opweld_op(operand) == "visible_range"]


REWRITE = Rewrite("latent_attention", {*attention.REWRITE.anchors, _CALL}, _match)
