"""Gives back eager's strides and aliasing wherever a program could tell the difference, and nowhere else.

A fused op lays its output out to suit the usual next step, and pointwise ops and views pass a layout on.
"""

from torch.fx import Node
from torch.fx.node import Target

from opweld.graph_passes.compat.torch_internals import registered_op
from opweld.graph_passes.matching.calls import name_of, opweld_op, spelling_of
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import is_opaque
from opweld.graph_passes.matching.values import hint, is_tensor, rank, tensor, value
from opweld.graph_passes.matching.views import inverse, reshape_operand

# These allocate their result, with strides that do not depend on the operands'.
_OWN_LAYOUT = frozenset({"matmul", "linear", "addmm", "baddbmm"})
_STRIDE_READERS = frozenset(
    {"as_strided", "as_strided_scatter", "stride", "sym_stride", "storage_offset", "is_contiguous", "view_as_complex"}
)
_VIEW_TO_RESHAPE: dict[Target, Target] = {"view": "reshape", "view_as": "reshape_as"}


def restore_layouts(editor: Editor) -> None:
    """Restores a tensor where it is made, so all views of memory that is written or observed are as in eager."""
    effects = editor.effects
    observed = {operand for node in editor.graph.nodes if observes_layout(node) for operand in node.all_input_nodes}
    relaid: set[Node] = set()  # nodes whose strides may differ from eager's
    for node in list(editor.graph.nodes):
        if opweld_op(node):
            _protect_saved_operands(node, editor)
        if node in editor.replacements:
            differs = not editor.replacements[node]
        elif relaid.isdisjoint(node.all_input_nodes) or _has_own_layout(node) or effects.returns_what_it_writes(node):
            continue
        elif bases := [base for base in node.all_input_nodes if is_tensor(base) and effects.overlap(node, base)]:
            if not relaid.isdisjoint(bases):
                relaid.add(node)
                node.target = _VIEW_TO_RESHAPE.get(node.target, node.target)
            continue
        else:
            differs = spelling_of(node) != "contiguous"

        if not is_tensor(node):
            if effects.holds_tensors(node):
                relaid.add(node)
        elif any(writer > node for writer in effects.writers(node)):
            # It may now be a view where eager copied, or be the very tensor that an op saved for its backward pass.
            _restride(node, editor, copy=True)
        elif differs and not observed.isdisjoint(effects.aliases(node)):
            _restride(node, editor, copy=False)
        elif differs:
            relaid.add(node)


def _has_own_layout(node: Node) -> bool:
    return name_of(node) in _OWN_LAYOUT or bool(opweld_op(node))


def observes_layout(node: Node) -> bool:
    spelling = spelling_of(node)
    if spelling in ("view", "view_as", "_unsafe_view"):  # those that `reshape` cannot stand in for
        return node.op != "call_method" or bool(node.kwargs) or reshape_operand(node) is None
    op = registered_op(node.target)
    foreign = op is not None and op[0] not in ("aten", "opweld")
    return node.op == "output" or spelling in _STRIDE_READERS or foreign or is_opaque(node)


def _restride(node: Node, editor: Editor, *, copy: bool) -> None:
    strides = [hint(stride) for stride in tensor(node).stride()]
    order = sorted(range(rank(node)), key=lambda dim: -strides[dim])
    with editor.emitting(node.next, node) as emit:
        dense = emit("contiguous", emit.permute(emit("clone", node) if copy else node, order))
        editor.stand_in(emit.permute(dense, inverse(order)), node)


def _protect_saved_operands(op: Node, editor: Editor) -> None:
    """An op may save for its backward pass an operand that eager had no need of, and that is overwritten later."""
    outputs = value(op) if isinstance(value(op), list | tuple) else [value(op)]
    if not any(getattr(output, "requires_grad", False) for output in outputs):
        return
    for operand in op.all_input_nodes:
        if is_tensor(operand) and any(writer > op for writer in editor.effects.writers(operand)):
            with editor.emitting(op, operand) as emit:
                op.replace_input_with(operand, emit("clone", operand))
