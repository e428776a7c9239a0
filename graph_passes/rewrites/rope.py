"""Rotary position embeddings, with a layer's query and key, and their norms, in one call."""

from collections.abc import Hashable, Iterable
from functools import partial

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import name_of
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline, Match
from opweld.graph_passes.matching.patterns import (
    fingerprint,
    neighbours,
    strip,
    upstream,
)
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import (
    dtype,
    elements,
    rank,
    same_sizes,
    shape,
    tensor,
)
from opweld.graph_passes.rewrites.qk_norm import NormedRotation, find_norms
from opweld.graph_passes.rewrites.rope_forms import ANCHORS, Rotation, find_rotation

# How many nodes may stand between the query's rotation and the key's.
_PARTNER_DISTANCE = 96
_STEPS_FROM_ANCHOR = 4


def _obstacle(rotation: Rotation) -> str | None:
    if any(tensor(table).requires_grad for table in rotation.tables) and tensor(rotation.result).requires_grad:
        return "its angles need a gradient"
    cos, sin = ((1, 1, 1, *shape(table))[-4:] for table in (rotation.cos, rotation.tables[-1]))
    if not same_sizes(cos, sin):
        return "its cosines and sines differ in shape"
    if not same_sizes(shape(rotation.result)[:-1], shape(rotation.base)[:-1]) or rotation.head_axis is None:
        return "its angles are not one set per position, shared by the heads"
    return None


def _signature(rotation: Rotation, effects: Effects) -> Hashable:
    """Equal for rotations that one call can do."""
    sizes = list((1, 1, 1, *shape(rotation.base)[:-1])[-3:])
    del sizes[rotation.head_axis or 0]
    form = (rotation.layout, rotation.clockwise, rotation.precision, rotation.head_axis, rank(rotation.base))
    extent = (len(rotation.window), len(rotation.rotated), rotation.rotated.start - rotation.window.start)
    return form, extent, repr(sizes), fingerprint(rotation.tables, rotation.result, effects)


def _partner(rotation: Rotation, candidates: Iterable[Node], effects: Effects) -> Rotation | None:
    """The first other rotation among the candidates, if one call can do both."""
    for node in candidates:
        other = find_rotation(node, effects) if name_of(node) in ANCHORS else None
        if other and other.result is not rotation.result:
            fits = not _obstacle(other) and _signature(other, effects) == _signature(rotation, effects)
            return other if fits else None
    return None


def find_query_and_key(key: Node, effects: Effects) -> tuple[Rotation, Rotation] | None:
    """The rotation that computes `key`, after that of the query which goes with it."""
    for anchor in upstream(strip(key), _STEPS_FROM_ANCHOR):
        rotation = find_rotation(anchor, effects) if name_of(anchor) in ANCHORS else None
        if rotation and strip(rotation.result) is strip(key) and not _obstacle(rotation):
            query = _partner(rotation, neighbours(anchor, _PARTNER_DISTANCE), effects)
            return (query, rotation) if query else None
    return None


def _build(rotations: list[Rotation], emit: Emitter) -> list[Node]:
    first = rotations[0]
    q, k, *_ = (*(rotation.operand(emit) for rotation in rotations), None)
    return _results(emit(torch.ops.opweld.rope.default, q, k, *first.cos_and_sin(emit), *_form(first)), rotations, emit)


def _build_normed(normed: list[NormedRotation], emit: Emitter) -> list[Node]:
    def operands(index: int) -> list[Node | None]:
        """q, k and their weights, of one stream."""
        (q, q_weight), (k, k_weight), *_ = (
            *(each.streams[index].operands(each.rotation, emit) for each in normed),
            (None, None),
        )
        return [q, k, q_weight, k_weight]

    first, streams = normed[0].rotation, normed[0].streams
    (q, k, *weights), prefix = operands(-1), operands(0) if len(streams) > 1 else []
    eps, *settings = streams[0].settings
    arguments = (q, k, *first.cos_and_sin(emit), *weights, eps, *_form(first), *settings, *prefix)
    return _results(emit(torch.ops.opweld.qk_norm_rope.default, *arguments), [each.rotation for each in normed], emit)


def _form(rotation: Rotation) -> tuple[str, int, int]:
    """The ops' `layout`, `rotary_dim` and `start`."""
    return rotation.layout, len(rotation.rotated), rotation.rotated.start - rotation.window.start


def _results(fused: Node, rotations: list[Rotation], emit: Emitter) -> list[Node]:
    first = rotations[0]
    outputs = [emit.permute(output, first.order) for output in emit.outputs(fused)[: len(rotations)]]
    padding = tuple(range(4 - rank(first.base)))
    return [emit("squeeze", output, padding) if padding else output for output in outputs]


def _as_match(*rotations: Rotation) -> Match:
    plain, normed = _as_plain_match(rotations), find_norms(rotations)
    if not normed:
        return plain
    streams = [stream for each in normed for stream in each.streams]
    return Match(
        results=[each.rotation.result for each in normed],
        inputs=[node for each in normed for node in each.inputs],
        build=partial(_build_normed, normed),
        dtype=dtype(streams[0].norm.x),
        features=[*plain.features, *(size for stream in streams for size in stream.features)],
        profit=partial(policy.rope, elements=sum(map(elements, plain.results)), upcasts=False),
        fallback=plain,
    )


def _as_plain_match(rotations: tuple[Rotation, ...]) -> Match:
    size = sum(elements(rotation.result) for rotation in rotations)
    upcasts = any(rotation.precision != dtype(rotation.base) for rotation in rotations)
    return Match(
        results=[rotation.result for rotation in rotations],
        inputs=[node for rotation in rotations for node in (rotation.base, *rotation.tables, *rotation.twins)],
        build=partial(_build, list(rotations)),
        dtype=dtype(rotations[0].base),
        features=[size for rotation in rotations for size in rotation.features],
        profit=partial(policy.rope, elements=size, upcasts=upcasts),
    )


def _match(anchor: Node, effects: Effects) -> Match | None:
    query = find_rotation(anchor, effects)
    if not query:
        return None
    if reason := _obstacle(query):
        raise Decline(reason)
    key = _partner(query, (node for node in neighbours(anchor, _PARTNER_DISTANCE) if node > anchor), effects)
    return _as_match(query, key).or_else(_as_match(query)) if key else _as_match(query)


REWRITE = Rewrite("rope", ANCHORS, _match)
