"""Attention under a mask that marks a list of keys for each query, as attention to those keys alone.

The mask is then not built, and the work is linear in the length. Latent attention gathers its latents, and does not
expand them. Where this does not apply or pay, `attention` takes the site with its mask.
"""

import operator
from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.compat.torch_internals import traced_value
from opweld.graph_passes.matching.calls import Call, name_of, opweld_op, parse
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import Effects, nodes_in
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import along_last_axis, find, number
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.sharing import shared_call
from opweld.graph_passes.matching.values import (
    Size,
    at_most,
    dtype,
    hint,
    is_tensor,
    rank,
    same,
    same_shape,
    same_sizes,
    shape,
    tensor,
)
from opweld.graph_passes.matching.views import Permuted, unreshaped
from opweld.graph_passes.rewrites.attention import without_repeats
from opweld.graph_passes.rewrites.expansions import Expansion
from opweld.graph_passes.rewrites.indexer import KIND
from opweld.graph_passes.rewrites.range_check import assert_in_range
from opweld.graph_passes.rewrites.visibility import Visibility, writers_between

_BLANKS = {"zeros": False, "zeros_like": False, "ones": True, "ones_like": True}


@dataclass(frozen=True)
class _Site:
    q: Permuted
    listed: Node
    """[B, S, n], where a number past the last key is padding."""
    spare: int
    """How many such numbers the scatter has columns for."""
    seen: Visibility
    """What else the mask asks of a key."""
    scale: float
    precision: torch.dtype


def _take_list(seen: Visibility, rows: tuple[Size, Size], effects: Effects) -> tuple[Node, int] | None:
    """Removes from `seen` the flags that a scatter has set, and returns its indices and its spare columns."""
    for place, (flags, _) in enumerate(seen.flags):
        along = [axis for axis in flags.axes if axis is not None]
        if along != sorted(along) or not same_sizes(_long_axes(shape(flags.node)), _long_axes((*rows, seen.keys))):
            continue
        marks = unreshaped(flags.node)
        if (cut := find(marks, "getitem")) and _keeps_first_keys(cut):
            marks = cut.input
        scatter = find(marks, "scatter")
        if not scatter or rank(scatter.node) != 3 or not along_last_axis(scatter) or scatter["value"] != flags.wanted:
            continue
        fits = all(same_sizes(shape(node)[:2], rows) for node in (scatter.node, scatter["index"]))
        is_blank = _BLANKS.get(name_of(scatter.input)) == (not flags.wanted)
        writers = writers_between(scatter.input, flags.node, effects) | effects.writers(scatter["index"])
        spare = shape(scatter.node)[2] - seen.keys
        if fits and is_blank and writers <= {scatter.node} and same(spare, hint(spare)):
            del seen.flags[place]
            return scatter["index"], hint(spare)
    return None


def _long_axes(sizes: tuple[Size, ...]) -> list[Size]:
    return [size for size in sizes if not same(size, 1)]


def _keeps_first_keys(cut: Call) -> bool:
    """`marks[..., :keys]`, which drops a column that was there to take the padding."""
    index = cut["index"]
    if not isinstance(index, tuple) or len(index) != 2 or index[0] is not ... or not isinstance(index[1], slice):
        return False
    return index[1].start is None and index[1].step is None


def _distinct(listed: Node) -> bool:
    while (cast := parse(listed)) and cast.name == "cast" and dtype(cast.node) in (torch.int32, torch.int64):
        listed = cast.input
    item = parse(listed)
    if not item or item.name != "getitem" or item["index"] != 1 or is_tensor(item.input):
        return False
    topk = find(item.input, "topk")
    return opweld_op(item.input) == "indexer_topk" or bool(topk and along_last_axis(topk))


def _lists(site: _Site, keys: Node | int, emit: Emitter) -> Node:
    """The op's `indices`. A mask shows a key once, however often it is marked."""
    once, listed = partial(shared_call, emit), site.listed
    assert_in_range(emit, listed, emit(operator.add, keys, site.spare), "an index of scatter")
    if not _distinct(listed):
        listed = once(operator.getitem, once(torch.sort, once("int", listed)), 0)
        before = once(torch.nn.functional.pad, listed, (1, -1), value=-1)
        listed = once(torch.where, once("ne", listed, before), listed, -1)
    checks = []
    for upper, comparison in ((False, "ge"), (True, "lt")):
        if limits := site.seen.limits(emit, upper, listed, keys):
            checks.append(emit(comparison, listed, emit("unsqueeze", limits, -1)))
    if mask := site.seen.mask(emit):
        whole = emit("expand", mask, emit.size(listed, 0), emit.size(listed, 1), keys)
        inside = emit("remainder", emit("long", listed), keys)
        checks.append(emit("gather", whole, -1, inside))
    for check in checks:
        listed = emit(torch.where, check, listed, -1)
    return emit("unsqueeze", emit("int", listed), 2)


def _over_latents(site: _Site, expansion: Expansion, emit: Emitter) -> list[Node]:
    def attend(q_nope: Node, q_rope: Node, latents: Node, rotary: Node) -> Node:
        operands = [emit("transpose", x, 1, 2) for x in (q_nope, q_rope, latents, rotary)]
        lists = _lists(site, emit.size(latents, 2), emit)
        return emit("transpose", emit(torch.ops.opweld.sparse_mla.default, *operands, lists, site.scale), 1, 2)

    return [expansion.absorbed(emit, site.q.build(emit, site.precision), attend)]


def _over_groups(site: _Site, k: Permuted, v: Permuted, emit: Emitter) -> list[Node]:
    """To the op, a group of heads is a sequence, with values for latents that score 0, and keys for rotary parts."""
    groups, (q, keys, values) = hint(k.shape[1]), (x.build(emit, site.precision) for x in (site.q, k, v))
    lists = emit("repeat_interleave", _lists(site, emit.size(keys, 2), emit), groups, 0)
    q = emit("transpose", emit("flatten", emit("unflatten", q, 1, (groups, -1)), 0, 1), 1, 2)
    keys, values = (emit("unsqueeze", emit("flatten", x, 0, 1), 2) for x in (keys, values))
    zeros = emit("expand", emit("new_zeros", q, hint(v.shape[3])), *(emit.size(q, dim) for dim in range(3)), -1)
    # A value that is not finite would not score 0. As in eager, it must spoil its own channel and no other.
    finite = emit("nan_to_num", values, 0.0, 0.0, 0.0)
    spoilt = emit("sum", emit("detach", emit("sub", values, finite)), 1, True, dtype=site.precision)
    out = emit("add", emit(torch.ops.opweld.sparse_mla.default, zeros, q, finite, keys, lists, site.scale), spoilt)
    return [emit("flatten", emit("unflatten", emit("transpose", out, 1, 2), 0, (-1, groups)), 1, 2)]


def _without_empty_past(node: Node) -> Node:
    """An empty cache joins a prompt's keys to a tensor with no elements."""
    cat = find(node, "cat")
    parts = [part for part in nodes_in(cat.input) if not same(tensor(part).numel(), 0)] if cat else []
    return parts[0] if len(parts) == 1 and same_shape(parts[0], node) else node


def _profit(keys: Size, least: int, setting: policy.Setting) -> str | None:
    """The comparison adds a guard, or a graph that was compiled for short prompts would build a long one's mask."""
    is_known = isinstance(keys, int) or traced_value(keys) is not None
    return policy.sparse_attention(setting, pays=not least or (is_known and bool(keys >= least)))


def _match(anchor: Node, effects: Effects) -> Match | None:
    call = parse(anchor)
    if not call or not is_tensor(mask := call["attn_mask"]) or dtype(mask) != torch.bool or rank(mask) != 4:
        return None
    operands = [call["query"], _without_empty_past(call["key"]), _without_empty_past(call["value"])]
    if not same(shape(mask)[1], 1) or call["is_causal"] is not False or any(rank(node) != 4 for node in operands):
        return None
    q, k, v = map(Permuted.of, operands)
    seen = Visibility(q.shape[2], k.shape[2])
    seen.add(mask, True, effects)
    if not (taken := _take_list(seen, (q.shape[0], q.shape[2]), effects)):
        return None
    listed, spare = taken
    scale = hint(q.shape[3]) ** -0.5 if call["scale"] is None else number(call["scale"])
    if scale is None or number(call["dropout_p"]) != 0:
        raise Decline("it has dropout, or a scale that is not a constant")
    site, decodes = _Site(q, listed, spare, seen, scale, dtype(anchor)), at_most(q.shape[2], policy.FEW_QUERIES)
    count, trains = hint(shape(listed)[2]), tensor(anchor).requires_grad
    if expansion := Expansion.of(q, k, v, effects):
        build, inputs, sizes = partial(_over_latents, site, expansion), expansion.inputs, expansion.widths
        latent = 2 * hint(shape(expansion.latents)[-1]) + hint(expansion.rotary.shape[3])
        widening = latent / hint(q.shape[3] + v.shape[3])
        least = 0 if decodes else policy.latents_worth_gathering(listed=count, widening=widening, trains=trains)
    else:
        k, v = without_repeats(k, v)
        if decodes or not same_sizes(k.shape[:3], v.shape[:3]) or not same(k.shape[0], q.shape[0]):
            return None  # A decode step's mask is one row.
        build, inputs, sizes = partial(_over_groups, site, k, v), [k.node, v.node], [k.shape[1]]
        least = policy.keys_worth_gathering(listed=count, group=hint(q.shape[1]) // hint(k.shape[1]), trains=trains)
    return Match(
        results=[anchor],
        inputs=[q.node, mask, listed, *seen.nodes, *inputs],
        build=build,
        dtype=site.precision,
        features=(q.shape[1], q.shape[3], v.shape[3], *sizes),
        profit=partial(_profit, seen.keys, least),
        recomputed=[call["key"], call["value"]],
    )


def _drop_masks(editor: Editor) -> None:
    """They hang on by sizes and in-place calls, where no single replacement reaches them."""
    if any(opweld_op(node) in ("indexer_topk", "sparse_mla") for node in editor.graph.nodes):
        editor.prune(editor.graph.nodes)


REWRITE = Rewrite(KIND, {"scaled_dot_product_attention"}, _match, finish=_drop_masks)
