"""Edits that change no result and let matchers follow values through in-place code."""

import operator

import torch
from torch.fx import Node

from opweld.graph_passes.compat.torch_internals import is_plain
from opweld.graph_passes.matching.calls import opweld_op, parse
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.filling import join_filled
from opweld.graph_passes.matching.values import dtype, is_tensor, rank, same_shape, tensor


def normalize(editor: Editor) -> None:
    """Makes each in-place call the definition that later nodes use, and drops idle splits and unused nodes.

    Dynamo records `x.add_(y); f(x)` with `f` reading the node that first made `x`. `add_` returns `x` itself,
    so `f` may as well read that, and then its operand says what it holds.
    """
    for node in list(editor.graph.nodes):
        if node in editor.effects:
            join_filled(node, editor)
            _name_the_dtype(node)
            _update_the_original(node, editor)
    for node in list(editor.graph.nodes):
        if node.target is operator.setitem:
            node = _as_index_put(node, editor)
        if editor.effects.returns_what_it_writes(node) and (call := parse(node)) and is_tensor(call.input):
            editor.stand_in(node, call.input)
        elif (whole := _only_piece_of(node)) and not editor.effects.writers(node):
            node.replace_all_uses_with(whole, delete_user_cb=lambda user: user.op != "output")
    editor.prune(editor.graph.nodes)


def _name_the_dtype(node: Node) -> None:
    """`x.type_as(y)` becomes `x.to(dtype)`, so that it does not keep `y` from being fused away."""
    if node.op == "call_method" and node.target == "type_as" and len(node.args) == 2:
        x, like = node.args
        if not (is_tensor(x) and is_tensor(like) and is_plain(tensor(x)) and is_plain(tensor(like))):
            return
        if tensor(x).device == tensor(like).device:
            node.target, node.args = "to", (x, dtype(like))


def _update_the_original(node: Node, editor: Editor) -> None:
    """`new = state.clone(); op(new); state.copy_(new)` becomes `op(state)`. Inductor would make both copies."""
    copy, effects = parse(node), editor.effects
    clone = parse(copy["value"]) if copy and copy.name == "copy" and effects.writes(node) else None
    if not copy or not clone or clone.name != "clone" or clone.input is not copy.input or len(clone.node.users) != 2:
        return
    state, op = copy.input, min(clone.node.users)
    if not opweld_op(op) or not is_plain(tensor(state)) or tensor(state).requires_grad:
        return
    if not any(clone.node < user < node for alias in effects.aliases(state) for user in alias.users):
        effects.remove(op)
        op.replace_input_with(clone.node, state)
        effects.add(op)
        node.replace_all_uses_with(state)
        editor.erase(node)
        editor.erase(clone.node)


def _only_piece_of(node: Node) -> Node | None:
    """`x`, if `node` is a piece of `x.tensor_split(...)` that leaves nothing for the others."""
    item = parse(node)
    pieces = parse(item.input) if item and item.name == "getitem" and is_tensor(node) else None
    if not pieces or pieces.name != "tensor_split" or not same_shape(node, pieces.input):
        return None
    return pieces.input if tensor(node).requires_grad == tensor(pieces.input).requires_grad else None


def _as_index_put(setitem: Node, editor: Editor) -> Node:
    """`vector[indices] = values`, which is how a permutation gets inverted, as a call that returns `vector`."""
    vector, indices, values = setitem.args
    if not (is_tensor(vector) and is_tensor(indices) and is_tensor(values) and rank(vector) == 1):
        return setitem
    operands = (vector, indices, values)
    if not all(
        dtype(node) == torch.int64 and same_shape(node, vector) and tensor(node).device == tensor(vector).device
        for node in operands
    ):
        return setitem
    with editor.graph.inserting_before(setitem):
        index_put = editor.graph.call_method("index_put_", (vector, (indices,), values))
    index_put.meta.update(setitem.meta, example_value=tensor(vector))
    editor.effects.add(index_put)
    editor.erase(setitem)
    return index_put
