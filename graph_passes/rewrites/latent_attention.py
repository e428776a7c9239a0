"""A decode step of multi-head latent attention (MLA), on the latents as they are cached.

A model expands all its latents `c` into keys `[c @ Wk.T | rotary]` and values `c @ Wv.T`, with two matrices for each
head. Products are associative, so `Wk` can be absorbed into the few queries, and `Wv` applied to their results.
"""

import operator
from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import opweld_op
from opweld.graph_passes.matching.effects import Effects, named_arguments, nodes_in
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import along_last_axis, find
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.sharing import shared, shared_call
from opweld.graph_passes.matching.values import (
    Size,
    at_most,
    dtype,
    hint,
    is_float,
    same,
    same_sizes,
    shape,
    tensor,
    value,
)
from opweld.graph_passes.matching.views import Permuted, unexpanded
from opweld.graph_passes.rewrites import attention
from opweld.graph_passes.rewrites.attention_masks import Mask, Window, merge
from opweld.graph_passes.rewrites.attention_steps import Attention
from opweld.graph_passes.rewrites.up_projections import Heads, UpProjection

_CALL = "cache_attention"
_OBSTACLES = ("block_table", "k_scales", "alibi_slopes", "q_lengths", "q_rope")


@dataclass(frozen=True)
class _Site:
    attention: Attention
    precision: torch.dtype
    keys: Heads
    values: Heads
    rotary: Permuted
    """[B, 1, keys, rotary size]"""
    projections: dict[Node, UpProjection]
    """By their results. Keys and values may have one between them."""

    @property
    def latents(self) -> Node:
        return self.projections[self.keys.result].latents

    @property
    def fits_mla_decode(self) -> bool:
        site = self.attention
        only_hides = all(mask.fill is not None and -3 not in mask.axes for mask in site.masks)
        return only_hides and site.window._replace(bottom_right=False) == Window() and not (site.softcap or site.sinks)


def _build(site: _Site, emit: Emitter) -> list[Node]:
    q, rotary = (operand.build(emit, site.precision) for operand in (site.attention.q, site.rotary))
    weights = {result: each.weight(emit, site.precision) for result, each in site.projections.items()}
    wkv_b1, wkv_b2 = (heads.matrices(emit, weights[heads.result]) for heads in (site.keys, site.values))
    latent_size, tokens = hint(shape(site.latents)[-1]), (emit.size(q, 0), emit.size(q, 2))
    sizes = (emit.size(rotary, 0), 1, emit.size(rotary, 2), latent_size)
    latents = emit("reshape", emit.cast(site.latents, site.precision), sizes)

    def project(x: Node, matrices: Node) -> Node:
        """Each head of [B, heads, T, D] times its own matrix."""
        product = emit(torch.bmm, emit("flatten", emit("transpose", x, 0, 1), 1, 2), matrices)
        return emit("transpose", emit("unflatten", product, 1, tokens), 0, 1)

    cut = site.keys.size
    q_nope, q_rope = (emit(operator.getitem, q, (..., part)) for part in (slice(cut), slice(cut, None)))
    absorbed = project(q_nope, wkv_b1)
    if site.fits_mla_decode:
        out = _by_mla_decode(site.attention, absorbed, q_rope, latents, rotary, emit)
    else:
        call = attention.over_cache(
            site.attention, absorbed, latents, latents, emit, q_rope=q_rope, k_rope_cache=rotary
        )
        out = emit.outputs(call)[0]
    return [emit.permute(project(out, emit("transpose", wkv_b2, 1, 2)), site.attention.result_order)]


def _by_mla_decode(site: Attention, q_nope: Node, q_rope: Node, latents: Node, rotary: Node, emit: Emitter) -> Node:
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
    window = Window(*(given.get(name, default) for name, default in Window(True, True)._asdict().items()))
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


def _parts_of_keys(k: Permuted) -> tuple[Permuted, Permuted] | None:
    """What each head has of its own, and the channels after those, which all heads share."""
    cat = find(k.node, "cat")
    if not cat or k.order[-1] != 3 or not along_last_axis(cat) or len(parts := nodes_in(cat.input)) != 2:
        return None
    if any(len(shape(part)) != 4 for part in (parts[0], unexpanded(parts[1]))):
        return None
    own, rotary = Permuted.of(parts[0], k.order), Permuted.of(unexpanded(parts[1]), k.order)
    batch, _, keys, size = k.shape
    return (own, rotary) if same_sizes(rotary.shape, (batch, 1, keys, size - own.shape[3])) else None


def _match(anchor: Node, effects: Effects) -> Match | None:
    read = _read_call(anchor) if opweld_op(anchor) == _CALL else attention.read_decode_step(anchor, effects)
    if not read:
        return None
    written, result, precision = read
    q, k, v = written.q, written.k, written.v
    if len(k.order) != 4 or same(q.shape[2], k.shape[2]) or same(k.shape[1], 1):
        return None
    parts = _parts_of_keys(k)
    keys, values = parts and Heads.of(parts[0], effects), Heads.of(v, effects)
    if not parts or not keys or not values or not all(same_sizes(x.shape[:2], q.shape[:2]) for x in (k, v)):
        return None
    projections = {heads.result: UpProjection.of(heads.result) for heads in (keys, values)}
    if len({each.latents for each in projections.values()}) > 1:
        raise Decline("its keys and its values come from different latents")
    site = _Site(written, precision, keys, values, parts[1], projections)
    inputs = [q.node, site.rotary.node, written.sinks, *(mask.node for mask in written.masks)]
    widths = [shape(node)[-1] for node in (site.latents, *projections)]
    return Match(
        results=[result],
        inputs=inputs + [node for each in projections.values() for node in each.inputs],
        build=partial(_build, site),
        dtype=precision,
        features=(q.shape[1], q.shape[3], parts[0].shape[3], v.shape[3], *widths),
        profit=partial(policy.latent_attention, queries=hint(q.shape[2]), keys=hint(k.shape[2])),
        any_size=[call for bound in anchor.all_input_nodes for call in _range_behind(bound)],
    )


def _range_behind(node: Node) -> list[Node]:
    return [operand for operand in node.all_input_nodes if opweld_op(operand) == "visible_range"]


REWRITE = Rewrite("latent_attention", {*attention.REWRITE.anchors, _CALL}, _match)
