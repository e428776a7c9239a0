"""What Dynamo knows about a node's value. Nothing here adds a guard.

A node's example value always describes the tensor that eager would have there, even after a rewrite.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch.fx import Node

from opweld.graph_passes.compat.torch_internals import Symbolic, expression, statically_known_true, traced_value

Size = int | torch.SymInt

_DATA_DEPENDENT_SIZE = 4096
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_ROOT = re.compile(r"^[LG]\[[^]]*\]|\._modules|'")
_TORCH_FOLDER = Path(torch.__file__).parent


def value(argument: object) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def is_tensor(argument: object) -> TypeGuard[Node]:
    return isinstance(argument, Node) and isinstance(example := value(argument), torch.Tensor) and not example.is_nested


def is_float(argument: object) -> TypeGuard[Node]:
    """Whether an argument of a call is a tensor of floats."""
    return is_tensor(argument) and tensor(argument).is_floating_point()


def tensor(node: Node) -> torch.Tensor:
    return node.meta["example_value"]


def shape(node: Node) -> tuple[Size, ...]:
    """Of the tensor that the node computes. A size may be symbolic."""
    return tuple(tensor(node).shape)


def rank(node: Node) -> int:
    return tensor(node).ndim


def dtype(node: Node) -> torch.dtype:
    """Of the tensor that the node computes."""
    return tensor(node).dtype


def same(a: Size, b: Size) -> bool:
    """Equal in every call that this graph will serve, not just in the traced one."""
    if type(a) is int and type(b) is int:
        return a == b
    if isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt) and expression(a) == expression(b):
        return True  # Comparing them would take far longer.
    return statically_known_true(a == b)


def at_most(size: Size, most: Size) -> bool:
    return statically_known_true(size <= most)


def same_sizes(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def has_shape(node: Node, *sizes: Size) -> bool:
    return same_sizes(shape(node), sizes)


def same_shape(a: Node, b: Node) -> bool:
    return same_sizes(shape(a), shape(b))


def hint(size: Size) -> int:
    """The size in the traced call. Only the policy may rely on it, unless the match lists it among its features."""
    known = traced_value(size) if isinstance(size, torch.SymInt) else size
    return _DATA_DEPENDENT_SIZE if known is None else int(known)


def elements(node: Node) -> int:
    return math.prod(map(hint, shape(node)))


def scalar(argument: object) -> Any:
    """A Python argument as it was in the traced call. `safety.plan` holds the symbolic ones in a span to that."""
    known = value(argument)
    return traced_value(known) if isinstance(known, Symbolic) else known


def axis(dim: object, ndim: int) -> int | None:
    """A `dim` argument that names one axis, counted from the front."""
    if isinstance(dim, list | tuple) and len(dim) == 1:
        dim = dim[0]
    return dim % ndim if type(dim) is int and ndim else None


def source_line(node: Node) -> str:
    """`path:line` of the innermost frame that is not torch's own."""
    frames = _FRAME.findall(node.stack_trace or "")
    users_frames = [frame for frame in frames if not Path(frame[0]).is_relative_to(_TORCH_FOLDER)] or frames
    return ":".join(users_frames[-1]) if users_frames else "unknown"


def module_name(node: Node) -> str:
    """Of the innermost module that makes the call, without the variable that holds the model. Or else its line."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return _ROOT.sub("", paths[-1]).replace("[", ".").replace("]", "").strip(".") if paths else source_line(node)
