"""A decode step's write to its cache goes into the attention that follows, which spares a launch in each layer."""

import operator
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes.matching.calls import opweld_op
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import Effects, is_opaque, named_arguments, nodes_in
from opweld.graph_passes.matching.values import same, shape

_CACHE = ("k_cache", "v_cache")
# What the two ops take, and the joint one does not, at the value that it assumes.
_UNUSED = ("block_table", "k_scales", "v_scales", "counts", "static_scales", "alibi_slopes", "q_lengths", "q_rope")
_ASSUMED: dict[str, Any] = {"format": "16-bit", "k_rope_cache": None, **dict.fromkeys(_UNUSED)}


def join_writes(editor: Editor) -> None:
    for attend in [node for node in editor.graph.nodes if opweld_op(node) == "cache_attention"]:
        if arguments := _joint_arguments(attend, editor.effects):
            append, (out,) = named_arguments(attend)["q"], (user for user in attend.users if user.users)
            with editor.emitting(attend, out) as emit:
                editor.stand_in(joint := emit(torch.ops.opweld.rope_cache_attention.default, **arguments), out)
                if out in editor.replacements:
                    editor.replacements[joint] = editor.replacements[out]
                for node in (*attend.users, attend, append):
                    editor.erase(node)


def _joint_arguments(attend: Node, effects: Effects) -> dict[str, Any] | None:
    reading = named_arguments(attend)
    append = reading.pop("q")
    if opweld_op(append) != "rope_cache_append" or len(append.users) != 1 or not same(shape(append)[2], 1):
        return None
    writing = named_arguments(append)
    if [(user.target, user.args[1:]) for user in attend.users if user.users] != [(operator.getitem, (0,))]:
        return None
    if any(reading[name] is not writing[name] for name in _CACHE) or append in nodes_in(reading):
        return None
    if any(given.get(name, value) != value for given in (reading, writing) for name, value in _ASSUMED.items()):
        return None
    arguments = {name: value for name, value in (writing | reading).items() if name not in _ASSUMED}
    return arguments if _may_wait(append, attend, arguments, effects) else None


def _may_wait(append: Node, attend: Node, arguments: dict[str, Any], effects: Effects) -> bool:
    """Whether the write can be put off until the attention, whose programs then read as others write."""
    caches = [arguments[name] for name in _CACHE]
    others = nodes_in([value for name, value in arguments.items() if name not in _CACHE])
    if effects.region(append) != effects.region(attend) or effects.overlap(*caches):
        return False
    if any(effects.overlap(cache, other) for cache in caches for other in others):
        return False
    between = [*takewhile(lambda node: node is not attend, _after(append))]
    writers = {writer for operand in (*caches, *others) for writer in effects.writers(operand)}
    read = [operand for node in between if not _is_size(node) for operand in node.all_input_nodes]
    reads_cache = any(effects.overlap(cache, operand) for cache in caches for operand in read)
    return not reads_cache and writers.isdisjoint(between) and not any(map(is_opaque, between))


def _after(node: Node) -> Iterator[Node]:
    while True:
        yield (node := node.next)


def _is_size(node: Node) -> bool:
    return node.op == "call_method" and node.target in ("size", "stride")
