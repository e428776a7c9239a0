"""One node for the masks and tables that models derive again in every layer.

Inductor takes a cheap operand of an op for one to recompute, which is a launch and a copy for each layer.
"""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch.fx import Node

from opweld.graph_passes.compat.torch_internals import is_contiguous, is_plain, storing_op
from opweld.graph_passes.matching.effects import nodes_in
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.patterns import fingerprint
from opweld.graph_passes.matching.values import is_tensor, shape, tensor


def shared(emit: Emitter, node: Node) -> Node:
    """A node with the values of this one, which is an earlier site's where that had the same."""
    if torch.is_grad_enabled() and tensor(node).requires_grad:  # Equal values may lead back to different leaves.
        return node
    contents = fingerprint(node, emit.before, emit.effects)
    known = emit.memo.get(contents)
    if not _is_available(known, emit) or fingerprint(known, emit.before, emit.effects) != contents:
        emit.memo[contents] = node
    return _stored(emit, emit.memo[contents])


def shared_call(emit: Emitter, op: str | Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A call whose result nothing writes to, which is an earlier site's where that had the same operands."""
    if torch.is_grad_enabled() and any(is_tensor(node) and tensor(node).requires_grad for node in nodes_in(args)):
        return emit(op, *args, **kwargs)
    key = (op, fingerprint((args, tuple(kwargs.items())), emit.before, emit.effects))
    if not _is_available(emit.memo.get(key), emit):
        emit.memo[key] = emit(op, *args, **kwargs)
    return emit.memo[key]


def _stored(emit: Emitter, node: Node) -> Node:
    is_input = any(alias.op == "placeholder" for alias in emit.effects.aliases(node))
    if is_input or emit.effects.writers(node) or not is_plain(tensor(node)) or not is_contiguous(tensor(node)):
        return node
    key = (storing_op(), node)
    if not _is_available(emit.memo.get(key), emit):
        # Before 2.13, Inductor cannot sort several dynamic strides, even equal ones. A matrix has only one.
        merges = torch.__version__ < "2.13" and not all(isinstance(size, int) for size in shape(node)[2:])
        rows = emit("flatten", node, 0, -2) if merges else node
        stored = emit(storing_op(), rows, emit("stride", rows))
        emit.memo[key] = emit("view_as", stored, node) if merges else stored
    return emit.memo[key]


def _is_available(node: Node | None, emit: Emitter) -> TypeGuard[Node]:
    return node is not None and bool(node.users) and node < emit.before
