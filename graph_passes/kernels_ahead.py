"""Starts on the kernels of a rewritten graph's ops, which would otherwise compile one by one in its first call."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.node import map_aggregate, map_arg

from opweld.custom_ops.runtime.ahead import compile_ahead
from opweld.custom_ops.runtime.interpreter_internals import interpreting
from opweld.custom_ops.runtime.registration import OPS
from opweld.graph_passes.compat.torch_internals import Symbolic, is_plain, traced_value
from opweld.graph_passes.matching.examples import frozen, tensors_in
from opweld.graph_passes.matching.values import hint, value

DEVICES = ("cuda",)


def compile_kernels_ahead(graph: Graph) -> None:
    ops = {target: op for op in OPS for target in (op.overload, op.overload.overloadpacket)}
    seen: set[Hashable] = set()
    for node in graph.nodes:
        if node.op != "call_function" or (op := ops.get(node.target)) is None:
            continue
        arguments = list(op.named(*map_arg(node.args, value), **map_arg(node.kwargs, value)).values())
        operands = tensors_in(arguments)
        if not operands or operands[0].device.type not in DEVICES or interpreting() or not all(map(is_plain, operands)):
            continue
        key = op.name, operands[0].device, frozen(map_aggregate(arguments, _outline))
        if key not in seen and all(operand.dtype != torch.float64 for operand in operands):
            seen.add(key)
            compile_ahead(op, [_as_traced(argument) for argument in arguments], operands[0].device)


def _outline(argument: Any) -> Any:
    return (argument.shape, argument.stride(), argument.dtype) if isinstance(argument, Tensor) else argument


def _as_traced(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return list(map(_as_traced, argument))
    if not isinstance(argument, Tensor):
        return traced_value(argument) if isinstance(argument, Symbolic) else argument
    sizes, strides = (list(map(hint, each)) for each in (argument.shape, argument.stride()))
    return torch.empty_strided(sizes, strides, dtype=argument.dtype, device="meta")
