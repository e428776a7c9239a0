"""The private torch APIs for rewriting the graphs that autograd makes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_arg

from opweld.custom_ops.runtime.features import Feature
from opweld.custom_ops.runtime.torch_internals import OpOverload

PATTERNS = Feature(
    "the rewrites of backward graphs",
    "a tied table's two gradients are added whole",
    "torch._inductor.fx_passes.post_grad:pass_patterns",
    "torch._inductor.pattern_matcher:CallFunction",
    "torch._inductor.pattern_matcher:KeywordArg",
    "torch._inductor.pattern_matcher:Match.output_node",
    "torch._inductor.pattern_matcher:Match.replace_by_example",
    "torch._inductor.pattern_matcher:register_graph_pattern",
)


def replace_sums_with(op: OpOverload, replacement: Callable[..., Tensor], applies: Callable[..., bool]) -> None:
    """Have Inductor put `replacement(other, *arguments)` for `other + op(*arguments)`, where it `applies`."""
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunction, KeywordArg, register_graph_pattern

    names = ["other", *(argument.name for argument in op._schema.arguments)]

    def operands(match: Any) -> list[Any]:
        return [match.kwargs[name] for name in names]

    def check(match: Any) -> bool:
        return not match.output_node().kwargs and applies(*map_arg(operands(match), lambda node: node.meta["val"]))

    def replace(match: Any, **_: Any) -> None:
        given = operands(match)

        def with_constants(*values: Any) -> Tensor:
            remaining = iter(values)
            return replacement(*map_arg(given, lambda node: next(remaining)))

        match.replace_by_example(with_constants, [each for each in given if isinstance(each, torch.fx.Node)])

    other, call = KeywordArg("other"), CallFunction(op, *map(KeywordArg, names[1:]))
    for addends in ((other, call), (call, other)):
        # The first of the passes, since a later one would fold the sum into a matrix product.
        pattern = CallFunction(torch.ops.aten.add.Tensor, *addends)
        register_graph_pattern(pattern, check, pass_dict=pass_patterns[0])(replace)
