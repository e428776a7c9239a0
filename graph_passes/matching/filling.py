"""A blank tensor that two assignments fill, `out[..., ::2] = a; out[..., 1::2] = b`, is a join of `a` and `b`."""

import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from opweld.graph_passes.compat.torch_internals import is_plain
from opweld.graph_passes.matching.calls import name_of, parse
from opweld.graph_passes.matching.channels import constant_index, last_axis_index
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import Effects, nodes_in
from opweld.graph_passes.matching.values import dtype, has_shape, is_float, rank, shape, tensor

_BLANKS = ("empty_like", "zeros_like", "zeros")


class _Assignment(NamedTuple):
    write: Node
    channels: range
    values: Node


def join_filled(blank: Node, editor: Editor) -> None:
    """If `blank` is filled so, puts the join in its place. Matchers follow values, and an assignment returns none."""
    if name_of(blank) not in _BLANKS or not is_float(blank) or not rank(blank) or blank.kwargs.get("requires_grad"):
        return
    users = sorted(blank.users)[:2]
    parts = [part for user in users if (part := _assignment(user, blank, editor.effects))]
    if len(parts) != 2 or not _may_wait(parts[0], parts[1], blank, editor.effects):
        return
    a, b = sorted(parts, key=lambda part: part.channels.start)
    whole, cut = range(shape(blank)[-1]), len(a.channels)
    are_adjacent = (a.channels, b.channels) == (whole[:cut], whole[cut:])
    alternate = (a.channels, b.channels) == (whole[::2], whole[1::2]) and 2 * cut == len(whole)
    if not (are_adjacent or alternate):
        return
    with editor.emitting(parts[1].write.next, blank) as emit:
        common = dtype(a.values) if dtype(a.values) == dtype(b.values) else dtype(blank)
        values = (emit.cast(a.values, common), emit.cast(b.values, common))
        joined = emit(torch.cat, values, -1) if are_adjacent else emit("flatten", emit(torch.stack, values, -1), -2)
        joined = emit.keep(emit.cast(joined, dtype(blank)))
        editor.replacements[joined] = False
        editor.stand_in(joined, blank)
    for node in sorted({blank, *users, *(part.write for part in parts)}, reverse=True):
        editor.erase(node)


def _assignment(user: Node, blank: Node, effects: Effects) -> _Assignment | None:
    """`blank[..., channels] = values` or `blank[..., channels].copy_(values)`, for values of that slice's shape."""
    if user.target is operator.setitem:
        write, values = user, user.args[2]
    elif user.target is operator.getitem and len(user.users) == 1 and (copy := parse(next(iter(user.users)))):
        if copy.name != "copy" or copy.input is not user or copy.node.users or not effects.writes(copy.node):
            return None
        write, values = copy.node, copy["value"]
    else:
        return None
    *leading, width = shape(blank)
    index = constant_index(last_axis_index(user.args[1], rank(blank)))
    if user.args[0] is not blank or nodes_in(user.args[1]) or not isinstance(index, slice):
        return None
    if not isinstance(width, int) or not is_float(values) or effects.overlap(values, blank):
        return None
    channels = range(width)[index]
    fits = has_shape(values, *leading, len(channels)) and tensor(values).device == tensor(blank).device
    are_plain = is_plain(tensor(values)) and is_plain(tensor(blank))
    return _Assignment(write, channels, values) if fits and are_plain else None


def _may_wait(first: _Assignment, second: _Assignment, blank: Node, effects: Effects) -> bool:
    """Whether the first assignment could as well be made with the second."""
    # The CPU's autocast refuses to join tensors of the other 16-bit dtype.
    on_autocast_cpu = tensor(blank).device.type == "cpu" and "cpu" in effects.autocast_devices(second.write)
    changed = any(first.write < writer < second.write for writer in effects.writers(first.values))
    is_unread = first.write < second.write and all(user > second.write for user in sorted(blank.users)[2:])
    return effects.region(blank) == effects.region(second.write) and is_unread and not changed and not on_autocast_cpu
