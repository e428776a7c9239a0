"""The writes of a layer's keys and values to a cache, with the rotation and the norms of its query and key."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import opweld_op, parse
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import Effects, named_arguments, nodes_in
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import fingerprint, neighbours
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import axis, dtype, hint, is_float, rank, same_sizes, shape, tensor
from opweld.graph_passes.matching.views import Permuted
from opweld.graph_passes.rewrites import cache_positions
from opweld.graph_passes.rewrites.cache_attention import join_writes
from opweld.graph_passes.rewrites.norm import Norm, find_rms_norm
from opweld.graph_passes.rewrites.rope import find_query_and_key
from opweld.graph_passes.rewrites.rope_forms import Rotation

_APPEND = "kv_cache_append"
_REQUIRED = ("k_cache", "v_cache", "positions", "block_table", "k_scales", "v_scales")
_TOKEN_AXIS = 2
_VALUES_DISTANCE = 16


@dataclass(frozen=True)
class _Write:
    """`cache.index_copy_(2, positions, rows)`"""

    node: Node
    cache: Node
    positions: Node
    rows: Node

    @classmethod
    def of(cls, node: Node, effects: Effects) -> "_Write | None":
        call = parse(node)
        if not call or call.name != "index_copy" or not effects.writes(node) or not is_float(node):
            return None
        if rank(node) != 4 or axis(call["dim"], 4) != _TOKEN_AXIS or rank(call["index"]) != 1:
            return None
        return cls(node, call.input, call["index"], call["source"])

    def pairs_with(self, other: "_Write", effects: Effects) -> bool:
        places = (fingerprint(write.positions, write.node, effects) for write in (self, other))
        alike = same_sizes(shape(self.node)[:3], shape(other.node)[:3]) and dtype(self.node) == dtype(other.node)
        return alike and len(set(places)) == 1 and not effects.overlap(self.cache, other.cache)


@dataclass(frozen=True)
class _Turned:
    """A query or a key on its way to attention: normalised head by head, perhaps, and rotated."""

    rotation: Rotation
    norm: Norm | None = None

    def with_norm(self) -> "_Turned":
        heads = Permuted.of(self.rotation.base)
        norm = find_rms_norm(heads.node)
        whole = heads.order[-1] == 3 and len(self.rotation.window) == hint(heads.shape[-1])
        fits = norm and norm.weight and whole and dtype(norm.x) == self.rotation.precision
        return replace(self, norm=norm if fits else None)

    @property
    def inputs(self) -> list[Node | None]:
        operands = (self.norm.x, self.norm.weight) if self.norm else (self.rotation.base,)
        return [*operands, *self.rotation.tables, *self.rotation.twins]

    def operand(self, emit: Emitter) -> Node:
        if self.norm:
            return emit.permute(self.norm.x, Permuted.of(self.rotation.base).order)
        return self.rotation.operand(emit)


@dataclass(frozen=True)
class _Site:
    """A pair of writes, or a call of `kv_cache_append`."""

    keys: Node
    values: Node
    writes: list[Node]
    inputs: list[Node]
    """Those that describe the cache."""
    append: Callable[..., list[Node]]
    """Takes the emitter, an op, and its arguments but for the cache's. Gives the call, then a node for each tensor in
    `writes`."""

    @classmethod
    def of_writes(cls, keys: _Write, values: _Write) -> "_Site":
        def append(emit: Emitter, op: Any, *operands: Node, **options: Any) -> list[Node]:
            cache = (keys.cache, values.cache, emit.pad_rank(keys.positions, 2), None, None, None)
            cache_positions.note(emit, call := emit(op, *operands, *cache, **options))
            return [call, keys.cache, values.cache]

        inputs = [keys.cache, values.cache, keys.positions, values.positions]
        return cls(keys.rows, values.rows, [keys.node, values.node], inputs, append)

    @classmethod
    def of_call(cls, node: Node) -> "_Site":
        cache = named_arguments(node)
        keys, values = cache.pop("k"), cache.pop("v")
        required = [cache.pop(name) for name in _REQUIRED]

        def append(emit: Emitter, op: Any, *operands: Node, **options: Any) -> list[Node]:
            return [emit.keep(emit(op, *operands, *required, **cache, **options))]

        return cls(keys, values, [node], nodes_in((required, cache)), append)


def _as_match(site: _Site, *turned: _Turned) -> Match:
    """`turned` is the query and the key, or empty."""

    def build(emit: Emitter) -> list[Node]:
        if not turned:
            return site.append(emit, torch.ops.opweld.kv_cache_append.default, site.keys, site.values)[1:]
        query, key = turned
        options = {"layout": key.rotation.layout, "rotary_dim": len(key.rotation.rotated)}
        if query.norm and key.norm:
            gains = {"q_norm_weight": emit.vector(query.norm.weight), "k_norm_weight": emit.vector(key.norm.weight)}
            options |= gains | {"eps": key.norm.eps, "weight_offset": key.norm.weight_offset}
        operands = (query.operand(emit), key.operand(emit), site.values, *key.rotation.cos_and_sin(emit))
        return site.append(emit, torch.ops.opweld.rope_cache_append.default, *operands, **options)

    sources = [node for part in turned for node in part.inputs] or [site.keys]
    return Match(
        results=[*(part.rotation.result for part in turned[:1]), *site.writes],
        inputs=[*site.inputs, site.values, *sources],
        build=build,
        dtype=dtype(site.keys),
        features=[
            *(shape(rows)[-1] for rows in (site.keys, site.values)),
            *(size for part in turned for size in part.rotation.features),
        ],
        profit=policy.saves_launches,
        updates=site.writes,
    )


def _rotates_in_append(rotation: Rotation, keys: Node) -> bool:
    in_place = rotation.layout in ("half", "interleaved") and rotation.rotated.start == rotation.window.start
    return in_place and rank(rotation.base) == 4 and rotation.head_axis == 1 and dtype(rotation.base) == dtype(keys)


def _with_rotations(site: _Site, effects: Effects) -> list[Match]:
    """The matches that take in more, the largest first."""
    rotations = find_query_and_key(site.keys, effects)
    if not rotations or not all(_rotates_in_append(rotation, site.keys) for rotation in rotations):
        return []
    if tensor(rotations[0].result).requires_grad:
        return []
    turned = [_Turned(rotation) for rotation in rotations]
    normed = [part.with_norm() for part in turned]
    settings = {part.norm and (part.norm.eps, part.norm.weight_offset) for part in normed}
    choices = [normed, turned] if len(settings) == 1 and None not in settings else [turned]
    return [_as_match(site, *parts) for parts in choices]


def _match(anchor: Node, effects: Effects) -> Match | None:
    if opweld_op(anchor) == _APPEND:
        matches = _with_rotations(_Site.of_call(anchor), effects)
        return reduce(Match.or_else, matches) if matches else None
    keys = _Write.of(anchor, effects)
    writes = (_Write.of(node, effects) for node in neighbours(anchor, _VALUES_DISTANCE) if node > anchor)
    values = next(filter(None, writes), None) if keys else None
    if not keys or not values or not keys.pairs_with(values, effects):
        return None
    if any(tensor(write.node).requires_grad for write in (keys, values)):
        raise Decline("the cache needs a gradient")
    site = _Site.of_writes(keys, values)
    return reduce(Match.or_else, [*_with_rotations(site, effects), _as_match(site)])


def _finish(editor: Editor) -> None:
    cache_positions.finish(editor)
    join_writes(editor)


REWRITE = Rewrite("cache", {"index_copy", _APPEND}, _match, finish=_finish)
