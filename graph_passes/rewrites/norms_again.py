"""An adapter's gradient needs its input. Where a norm makes that, backward runs the norm again.

The norm keeps its own input anyway. Its result is a seventh of what a layer with frozen weights would keep.
"""

import operator

import torch
from torch.fx import Node

from opweld.graph_passes.matching.calls import opweld_op
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import named_arguments
from opweld.graph_passes.matching.values import dtype, tensor

_ops = torch.ops.opweld
_NORMS = {"rms_norm": _ops.rms_norm, "layer_norm": _ops.layer_norm}
_WITHOUT_ADD = {f"add_{name}": op for name, op in _NORMS.items()}


def finish(editor: Editor) -> None:
    for layers in [node for node in editor.graph.nodes if opweld_op(node) in ("lora_linear", "gated_mlp")]:
        given = named_arguments(layers)
        trained = {name.split("_")[-1] for name, x in given.items() if isinstance(x, Node) and tensor(x).requires_grad}
        if "a" in trained and "weight" not in trained and (again := _norm_again(given["x"], editor)):
            layers.update_kwarg("x_again", again)


def _norm_again(normed: Node, editor: Editor) -> Node | None:
    """Only backward reads it, so the partitioner puts it there."""
    is_added = normed.target is operator.getitem and normed.args[1] == 0
    call = normed.all_input_nodes[0] if is_added else normed
    op = (_WITHOUT_ADD if is_added else _NORMS).get(opweld_op(call) or "")
    if not op or editor.effects.writers(normed):
        return None
    settings = named_arguments(call)
    with editor.emitting(call.next, normed) as emit:
        x = emit(operator.getitem, call, 1) if is_added else settings["x"]
        # Without `out_dtype` it also differs from the first call, with which it would otherwise be merged.
        rest = {name: value for name, value in settings.items() if name not in ("x", "residual", "out_dtype")}
        return emit.keep(emit(op.default, x, **rest)) if dtype(x) == dtype(normed) else None
