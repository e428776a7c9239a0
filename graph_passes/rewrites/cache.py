"""The writes of a layer's keys and values to a static cache, with the rotation and the norms of its query and key."""

from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import fingerprint, neighbours
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import axis, dtype, hint, is_float, rank, same_sizes, shape, tensor
from opweld.graph_passes.matching.views import Permuted
from opweld.graph_passes.rewrites import cache_positions
from opweld.graph_passes.rewrites.norm import Norm, find_rms_norm
from opweld.graph_passes.rewrites.rope import find_query_and_key
from opweld.graph_passes.rewrites.rope_forms import Rotation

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


def _as_match(keys: _Write, values: _Write, *turned: _Turned) -> Match:
    """`turned` is the query and the key, or empty."""

    def build(emit: Emitter) -> list[Node]:
        cache = (keys.cache, values.cache, emit.pad_rank(keys.positions, 2), None, None, None)
        if not turned:
            cache_positions.note(emit, emit(torch.ops.opweld.kv_cache_append.default, keys.rows, values.rows, *cache))
            return [keys.cache, values.cache]
        query, key = turned
        options = {"layout": key.rotation.layout, "rotary_dim": len(key.rotation.rotated)}
        if query.norm and key.norm:
            gains = {"q_norm_weight": emit.vector(query.norm.weight), "k_norm_weight": emit.vector(key.norm.weight)}
            options |= gains | {"eps": key.norm.eps, "weight_offset": key.norm.weight_offset}
        operands = (query.operand(emit), key.operand(emit), values.rows, *key.rotation.cos_and_sin(emit))
        rotated = emit(torch.ops.opweld.rope_cache_append.default, *operands, *cache, **options)
        cache_positions.note(emit, rotated)
        return [rotated, keys.cache, values.cache]

    sources = [node for part in turned for node in part.inputs] or [keys.rows]
    return Match(
        results=[*(part.rotation.result for part in turned[:1]), keys.node, values.node],
        inputs=[keys.cache, values.cache, keys.positions, values.positions, values.rows, *sources],
        build=build,
        dtype=dtype(keys.node),
        features=[
            *(shape(write.node)[-1] for write in (keys, values)),
            *(size for part in turned for size in part.rotation.features),
        ],
        profit=policy.saves_launches,
        updates=[keys.node, values.node],
    )


def _rotates_in_append(rotation: Rotation, keys: _Write) -> bool:
    in_place = rotation.layout in ("half", "interleaved") and rotation.rotated.start == rotation.window.start
    return (
        in_place and rank(rotation.base) == 4 and rotation.head_axis == 1 and dtype(rotation.base) == dtype(keys.node)
    )


def _match(anchor: Node, effects: Effects) -> Match | None:
    keys = _Write.of(anchor, effects)
    writes = (_Write.of(node, effects) for node in neighbours(anchor, _VALUES_DISTANCE) if node > anchor)
    values = next(filter(None, writes), None) if keys else None
    if not keys or not values or not keys.pairs_with(values, effects):
        return None
    if any(tensor(write.node).requires_grad for write in (keys, values)):
        raise Decline("the cache needs a gradient")
    match = _as_match(keys, values)
    rotations = find_query_and_key(keys.rows, effects)
    if not rotations or not all(_rotates_in_append(rotation, keys) for rotation in rotations):
        return match
    if tensor(rotations[0].result).requires_grad:
        return match
    turned = [_Turned(rotation) for rotation in rotations]
    match = _as_match(keys, values, *turned).or_else(match)
    normed = [part.with_norm() for part in turned]
    settings = {part.norm and (part.norm.eps, part.norm.weight_offset) for part in normed}
    return _as_match(keys, values, *normed).or_else(match) if len(settings) == 1 and None not in settings else match


REWRITE = Rewrite("cache", {"index_copy"}, _match, finish=cache_positions.finish)
