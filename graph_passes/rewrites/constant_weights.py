"""Tells a decode step's linear layers where they may load their weights while earlier kernels still run.

A layer without that promise waits for all kernels before it, and only then lets the next one start. So whatever depends
on the graph's first layer starts after all writes from outside the graph, and only the graph itself could be writing.
"""

from torch.fx import Node

from opweld.graph_passes.matching.calls import name_of, opweld_op
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import Effects, is_opaque, named_arguments
from opweld.graph_passes.matching.values import elements, hint, shape

_WEIGHTS = {
    "fused_linear": ("weight",),
    "fused_qkv": ("q_weight", "k_weight", "v_weight"),
    "fused_gate_up": ("gate_weight", "up_weight"),
}


def mark_constant_weights(editor: Editor) -> None:
    effects, after_a_layer = editor.effects, set[Node]()
    for node in editor.graph.nodes:
        follows = not after_a_layer.isdisjoint(_awaited(node, effects))
        if (op := opweld_op(node)) in _WEIGHTS:
            given = named_arguments(node)
            weights = [weight for name in _WEIGHTS[op] if (weight := given.get(name)) is not None]
            are_inputs = all(any(x.op == "placeholder" for x in effects.aliases(weight)) for weight in weights)
            is_one_row = elements(given["x"]) == hint(shape(given["x"])[-1])
            if follows and is_one_row and are_inputs and not any(map(effects.writers, weights)):
                node.kwargs = {**node.kwargs, "constant_weights": True}
            follows = follows or all(map(elements, (given["x"], *weights)))  # An empty layer launches nothing.
        if follows:
            after_a_layer.add(node)


def _awaited(node: Node, effects: Effects) -> list[Node]:
    """The operands that surely run first. Of others, as in `x.type_as(y)`, a node may need only the shape or dtype."""
    if is_opaque(node) or not effects.holds_tensors(node):
        return []
    return node.all_input_nodes if opweld_op(node) or name_of(node) in ("add", "mul") else node.all_input_nodes[:1]
