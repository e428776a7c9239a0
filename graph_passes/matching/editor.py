"""Every change to a graph goes through here, which keeps `Effects` true."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.fx import Graph, Node

from opweld.graph_passes.compat.torch_internals import (
    GuardOnDataDependentSymNode,
    fake_execution,
    guard_scalar,
    is_sharded,
)
from opweld.graph_passes.matching.calls import parse
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Decline
from opweld.graph_passes.matching.safety import Plan
from opweld.graph_passes.matching.values import dtype, is_tensor, same, same_shape, shape, tensor


class Editor:
    def __init__(self, graph: Graph, effects: Effects) -> None:
        self.graph, self.effects = graph, effects
        self.replacements: dict[Node, bool] = {}  # whether each has the strides of the node that it replaced
        self._memo: dict[Hashable, Node] = {}

    @contextmanager
    def emitting(self, before: Node, like: Node) -> Iterator[Emitter]:
        """On leaving the block, whatever was emitted and has no user is erased, unless it is to be kept."""
        emit = Emitter(before, like, self.effects, self._memo)
        try:
            with fake_execution(tensor(like)), torch.set_grad_enabled(tensor(like).requires_grad):
                yield emit
        except Exception:
            emit.kept.clear()
            raise
        finally:
            for node in reversed(emit.emitted):
                if not node.users and node not in emit.kept:
                    self.erase(node)

    def replace(self, plan: Plan) -> None:
        """Swaps in the replacement, or raises Decline with the graph unchanged."""
        results = list(filter(is_tensor, plan.match.results))
        for constant in plan.constants:
            guard_scalar(constant)
        with self.emitting(plan.before, results[0]) as emit:
            try:
                built = [emit.cast(new, dtype(old)) for new, old in zip(plan.match.build(emit), results, strict=True)]
            except (ValueError, TypeError) as refusal:  # how an op's fake implementation rejects its arguments
                raise Decline(str(refusal)) from refusal
            except GuardOnDataDependentSymNode as refusal:
                raise Decline("one of its sizes depends on data") from refusal
            except RuntimeError as refusal:
                if not is_sharded(tensor(results[0])):
                    raise
                raise Decline(f"it cannot be fused on DTensors: {str(refusal).splitlines()[0]}") from refusal
            pairs = list(zip(built, results, strict=True))
            if not all(same_shape(new, old) or old in plan.match.reshaped for new, old in pairs):
                raise Decline("an operand broadcasts the result to a larger shape")
            if list(map(_placements, built)) != list(map(_placements, results)):
                raise Decline("the op would place its result on the ranks in another way than torch does")
            for new, old in pairs:
                if same_shape(new, old):
                    (self.stand_in if old in plan.match.updates else self.substitute)(new, old)
                else:
                    old.replace_all_uses_with(new)
            operands = {operand for node in plan.dead for operand in node.all_input_nodes} - plan.dead
            for node in sorted(plan.dead, reverse=True):
                self.erase(node)
        self.prune(operands)

    def substitute(self, new: Node, old: Node) -> None:
        """`stand_in` for a tensor that is laid out anew, whose strides are restored wherever they can be seen."""
        self.replacements[new] = _same_strides(new, old)
        self.stand_in(new, old)

    def stand_in(self, new: Node, old: Node) -> None:
        """`new` takes over the later users of `old` and its example value, which the views among those users alias."""
        self.effects.remove(new)
        new.meta["example_value"] = tensor(old)
        self.effects.add(new)
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user > new)

    def erase(self, node: Node) -> None:
        self.effects.remove(node)
        self.replacements.pop(node, None)
        self.graph.erase_node(node)

    def prune(self, candidates: Iterable[Node]) -> None:
        """Erases those of `candidates` that provably do nothing, and then their operands.

        `Graph.eliminate_dead_code` is no substitute: it takes in-place methods for pure, and drops KV-cache writes.
        """
        pending = sorted(candidates)
        while pending:
            node = pending.pop()
            if node in self.effects and self._is_idle(node):
                pending += node.all_input_nodes
                self.erase(node)

    def _is_idle(self, node: Node) -> bool:
        if node.users or not (call := parse(node)):
            return False
        if call.name in ("dropout", "scaled_dot_product_attention") or "unbacked_bindings" in node.meta:
            return False  # it draws random numbers, or defines a size
        return not (self.effects.writes(node) and self.effects.is_write_seen(node, lambda user: False))


def _placements(node: Node) -> object:
    return getattr(tensor(node), "placements", None)


def _same_strides(a: Node, b: Node) -> bool:
    strides = zip(shape(a), tensor(a).stride(), tensor(b).stride(), strict=True)
    return all(same(size, 1) or same(ours, theirs) for size, ours, theirs in strides)
