"""Calls of the gated delta rule's ops: on distinct key heads, token by token where few, and on the state in place."""

from typing import Any

import torch
from torch.fx import Node

from opweld.graph_passes import policy
from opweld.graph_passes.matching.calls import opweld_op, parse
from opweld.graph_passes.matching.effects import Effects, named_arguments
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.match import Match
from opweld.graph_passes.matching.patterns import next_call, source, strip
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import at_most, dtype, is_tensor, same_shape, shape, tensor
from opweld.graph_passes.matching.views import unrepeated

_CHUNKED, _RECURRENT, _UPDATE = RULES = ("chunk_gated_delta_rule", "recurrent_gated_delta_rule", "gated_delta_update")
_TOKENS = ("q", "k", "v", "g", "beta")
_HEAD_AXIS = 2


def _leanest(arguments: dict[str, Any]) -> dict[str, Any]:
    """The ops map value heads to shared key heads themselves, and take g and beta in any precision."""
    precision = dtype(arguments["v"])
    leaner = {name: _uncast(arguments[name], precision) for name in ("g", "beta")}
    q, k = (unrepeated(arguments[name], _HEAD_AXIS) for name in ("q", "k"))
    if q and k and same_shape(q, k) and dtype(q) == dtype(k) == precision:
        leaner |= {"q": q, "k": k}
    return arguments | leaner


def _uncast(node: Node, precision: torch.dtype) -> Node:
    """A cast between two ops would be a launch of its own."""
    return strip(node) if dtype(node) == precision and dtype(strip(node)) == torch.float32 else source(node)


def _outputs(call: Node) -> dict[int, Node]:
    """The node that takes each of the outputs that are used. Empty if they are used in any other way."""
    items = [parse(user) for user in call.users]
    outputs = {item["index"]: item.node for item in items if item and item.name == "getitem"}
    return outputs if len(outputs) == len(items) and outputs.keys() <= {0, 1} else {}


def _write_back(initial_state: Node | None, final_state: Node | None, effects: Effects) -> Node | None:
    """`initial_state.copy_(final_state)`, if that is all that becomes of the final state."""
    copy = next_call(final_state, "copy") if final_state else None
    fits = copy and effects.writes(copy.node) and copy.input is initial_state and source(copy["value"]) is final_state
    return copy.node if copy and fits else None


def _as_match(op: str, arguments: dict[str, Any], results: dict[int, Node], update: Node | None = None) -> Match:
    """`results` has the output at 0 and the state at 1."""

    def build(emit: Emitter) -> list[Node]:
        options = {name: argument for name, argument in arguments.items() if name not in _TOKENS}
        call = emit(getattr(torch.ops.opweld, op).default, *(arguments[name] for name in _TOKENS), **options)
        outputs = [emit.keep(call), arguments["states"]] if op == _UPDATE else emit.outputs(call)
        return [outputs[index] for index in results]

    return Match(
        results=list(results.values()),
        inputs=list(filter(is_tensor, arguments.values())),
        build=build,
        dtype=dtype(arguments["v"]),
        features=[size for name in ("k", "v") for size in shape(arguments[name])[_HEAD_AXIS:]],
        profit=policy.saves_launches,
        updates=[update] if update else (),
    )


def _match(anchor: Node, effects: Effects) -> Match | None:
    op, arguments = opweld_op(anchor), _leanest(named_arguments(anchor))
    if op == _UPDATE:
        return _as_match(op, arguments, {0: anchor}, update=anchor)
    outputs = _outputs(anchor)
    if not outputs:
        return None
    trains = any(tensor(output).requires_grad for output in outputs.values())
    if trains or not at_most(shape(arguments["v"])[1], policy.FEW_QUERIES):
        return _as_match(op, arguments, outputs)

    functional, state = _as_match(_RECURRENT, arguments, outputs), arguments.get("initial_state")
    copy = _write_back(state, outputs.get(1), effects)
    if not copy or arguments.get("cu_seqlens") is not None:
        return functional
    kept = {name: arguments[name] for name in (*_TOKENS, "scale", "use_qk_l2norm_in_kernel") if name in arguments}
    return _as_match(_UPDATE, kept | {"states": state}, outputs | {1: copy}, update=copy).or_else(functional)


REWRITE = Rewrite("gated_delta", RULES, _match)
