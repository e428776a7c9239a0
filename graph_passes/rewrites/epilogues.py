"""What a dense linear layer can do to its result before it stores it: `residual + gate * activation(result)`."""

from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from opweld.fake_impls.elementwise import QUICK_GELU_SCALE
from opweld.graph_passes.matching.calls import name_of
from opweld.graph_passes.matching.patterns import (
    broadcasts_over_rows,
    downstream,
    either_order,
    find,
    next_call,
    rounded,
    source,
    strip,
)
from opweld.graph_passes.matching.values import dtype, is_float, rank, same, same_shape, shape, tensor
from opweld.graph_passes.rewrites.glu import find_activation

# A GELU that is written out takes this many steps.
STEPS_TO_ACTIVATION = 8
_LAST_STEPS = ("relu", "silu", "gelu", "mul", "div")
# Every activation has one of these, which are quicker to look for than its whole spelling.
_CURVES = frozenset({"relu", "silu", "gelu", "sigmoid", "erf", "tanh"})
# By what `find_activation` calls them, where its alpha is not 1.
_NAMES = {("silu", QUICK_GELU_SCALE): "quick_gelu"}
# Inductor fuses an activation with these, so taking it alone would spare no pass.
_POINTWISE = ("add", "sub", "mul", "div", "pow", "square")


@dataclass(frozen=True)
class Epilogue:
    result: Node
    activation: str | None = None
    gate: Node | None = None
    residual: Node | None = None

    @property
    def options(self) -> dict[str, Any]:
        named = {"activation": self.activation, "gate": self.gate}
        return {name: value for name, value in named.items() if value is not None}


def find_epilogues(product: Node) -> list[Epilogue]:
    """The one that takes in the most comes first."""
    activated = find_activated(product)
    found = [_with_residual(activated or Epilogue(product), product)]
    if activated and not next_call(activated.result, *_POINTWISE):
        found.append(activated)
    results = (epilogue for epilogue in found if epilogue and dtype(epilogue.result) == dtype(product))
    return [epilogue for epilogue in results if not tensor(epilogue.result).requires_grad]


def find_activated(product: Node) -> Epilogue | None:
    later = downstream(product, within=STEPS_TO_ACTIVATION, stop={"linear"})
    if _CURVES.isdisjoint(map(name_of, later)):
        return None
    for node in later:
        if name_of(node) not in _LAST_STEPS or not is_float(node) or rank(node) != rank(product):
            continue
        relu = find(node, "relu")
        found = (relu.input, "relu", 1.0) if relu else find_activation(node)
        if found and strip(found[0]) is product and (name := found[1] if found[2] == 1 else _NAMES.get(found[1:])):
            return Epilogue(rounded(node), name)
    return None


def _with_residual(epilogue: Epilogue, product: Node) -> Epilogue | None:
    scaling = next_call(epilogue.result, "mul")
    for own, other in either_order(scaling):
        if scaling and strip(own) is strip(epilogue.result) and _is_gate(other, product):
            epilogue = replace(epilogue, result=scaling.node, gate=source(other))
            break
    total = next_call(epilogue.result, "add")
    for own, other in either_order(total):
        if total and strip(own) is strip(epilogue.result) and strip(other) is not strip(own) and is_float(other):
            fits = same_shape(other, product) and dtype(source(other)) == dtype(product)
            return replace(epilogue, result=rounded(total.node), residual=source(other)) if fits else None
    return None


def _is_gate(node: Node, product: Node) -> bool:
    """Whether it has a factor for each output, which a sequence's tokens share."""
    return broadcasts_over_rows(node, product) and (rank(node) == 1 or same(shape(node)[-2], 1))
