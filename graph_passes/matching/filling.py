"""A blank tensor that two assignments fill, `out[..., ::2] = a; out[..., 1::2] = b`, is a join of `a` and `b`."""

import operator

import torch
from torch.fx import Node

from opweld.graph_passes.compat.torch_internals import is_plain
from opweld.graph_passes.matching.calls import name_of
from opweld.graph_passes.matching.channels import constant_index, last_axis_index, pairing
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.values import dtype, has_shape, is_float, rank, shape, tensor

_BLANKS = ("empty_like", "zeros_like", "zeros")


def join_filled(blank: Node, editor: Editor) -> None:
    """If `blank` is filled so, puts the join in its place. Matchers follow values, and an assignment returns none."""
    if name_of(blank) not in _BLANKS or not is_float(blank) or not rank(blank) or blank.kwargs.get("requires_grad"):
        return
    writes = sorted(blank.users)[:2]
    picked = [_assigned_channels(write, blank) for write in writes]
    if len(picked) != 2 or None in picked or not _may_wait(writes, blank, editor.effects):
        return
    (first, a), (second, b) = sorted(filter(None, picked), key=lambda part: part[0].start)
    join, channels = pairing(first, second) or (None, None)
    if channels != range(shape(blank)[-1]) or dtype(a) != dtype(b):
        return
    with editor.emitting(writes[1].next, blank) as emit:
        stacked = emit(torch.stack, (a, b), -2 if join == "half" else -1)
        joined = emit.keep(emit.cast(emit("flatten", stacked, -2), dtype(blank)))
        editor.replacements[joined] = False
        editor.stand_in(joined, blank)
    for node in (*writes, blank):
        editor.erase(node)


def _assigned_channels(write: Node, blank: Node) -> tuple[range, Node] | None:
    """The channels and their values, if `write` assigns a tensor of their own shape to a slice of them."""
    if write.target is not operator.setitem or write.args[0] is not blank:
        return None
    *leading, width = shape(blank)
    index, values = constant_index(last_axis_index(write.args[1], rank(blank))), write.args[2]
    if not isinstance(index, slice) or not isinstance(width, int) or not is_float(values) or values is blank:
        return None
    channels = range(width)[index]
    is_constant = len(write.all_input_nodes) == 2
    fits = has_shape(values, *leading, len(channels)) and tensor(values).device == tensor(blank).device
    return (channels, values) if is_constant and fits and is_plain(tensor(values)) and is_plain(tensor(blank)) else None


def _may_wait(writes: list[Node], blank: Node, effects: Effects) -> bool:
    """Whether the first assignment could as well be made with the second."""
    first, second = writes
    values = first.all_input_nodes[-1]
    # The CPU's autocast refuses to join tensors of the other 16-bit dtype.
    on_autocast_cpu = tensor(blank).device.type == "cpu" and "cpu" in effects.autocast_devices(second)
    changed = any(first < writer < second for writer in effects.writers(values))
    return effects.region(blank) == effects.region(second) and not changed and not on_autocast_cpu
