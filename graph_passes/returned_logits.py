"""Logits that a graph returns beside their loss are tied to autograd outside it.

AOTAutograd makes a gradient of zeros for each result that backward is not given one for. For logits, that is a pass to
write them and another to read them, though hardly any program differentiates both them and the loss.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opweld.graph_passes.compat.torch_internals import Compiler
from opweld.graph_passes.matching.effects import nodes_in


def compile_without_their_gradient(
    compiler: Compiler, module: GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    graph, tie = module.graph, torch.ops.opweld.as_linear.default
    (output,), placeholders = graph.find_nodes(op="output"), graph.find_nodes(op="placeholder")
    tied = [node for node in graph.find_nodes(op="call_function", target=tie) if set(node.users) == {output}]
    if not tied:
        return compiler(module, inputs)
    returned: Any = output.args[0]
    wanted = [*(node for node in returned if node not in tied), *nodes_in([node.args for node in tied])]
    computed = list(dict.fromkeys(node for node in wanted if isinstance(node, Node) and node.op != "placeholder"))
    places = {node: place for place, node in enumerate((*placeholders, *computed))}
    operands = {node: [operand and places[operand] for operand in node.args] for node in tied}
    output.args = (tuple(computed),)
    for node in tied:
        graph.erase_node(node)
    module.recompile()
    compiled = compiler(module, inputs)

    def run(*given: Any) -> list[Any]:
        values = (*given, *compiled(*given))
        made = {
            node: tie(*(None if place is None else values[place] for place in own)) for node, own in operands.items()
        }
        return [made[each] if each in made else values[places[each]] if each in places else each for each in returned]

    return run
