"""The bookkeeping around fused cache writes, gathered from all layers into a launch or two at the graph's end.

Each layer of a static cache has a counter, makes its positions from it and advances it. Left in place, that is a tiny
launch for each layer in the middle of the chain. And the op drops a token past the cache's end where eager raises, so
the bounds are asserted here.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from opweld.graph_passes.compat.torch_internals import add_to_each, assert_on_device
from opweld.graph_passes.matching.calls import parse
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import Effects, named_arguments
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.patterns import counts_from_zero, either_order, find, strip
from opweld.graph_passes.matching.values import dtype, is_tensor, rank, value
from opweld.graph_passes.matching.views import unreshaped

OVERFLOW = "index out of bounds: a position is outside the KV cache"

_REWRITTEN = "opweld_cache_write"


@dataclass(frozen=True)
class _Counter:
    tensor: Node
    advance: Node
    """`tensor.add_(step)`"""
    step: Node | int


def note(emit: Emitter, append: Node) -> None:
    """Marks a call as one of the rewrite's. The user's own calls of the op are left as they are."""
    append.meta[_REWRITTEN] = True
    emit.keep(append)


def finish(editor: Editor) -> None:
    appends = [node for node in editor.graph.nodes if node.meta.pop(_REWRITTEN, False)]
    places = itertools.groupby(appends, lambda node: (editor.effects.region(node), value(node.args[0]).device))
    for group in [list(group) for _, group in places]:
        _gather(group, editor)


def _gather(appends: list[Node], editor: Editor) -> None:
    counters, checks, unknown = {}, [], []
    for append in appends:
        positions = named_arguments(append)["positions"]
        if counter := _counter_behind(positions, append, editor.effects):
            counters[append] = counter
            append.replace_input_with(positions, counter.tensor)
            editor.prune([positions])
        else:
            with editor.emitting(append, positions) as emit:
                unknown.append(emit.keep(emit("flatten", _is_within(emit, positions, _last_start(emit, append, 1)))))

    distinct = list(dict.fromkeys(counters.values()))
    with editor.emitting(editor.effects.end_of_region(appends[0]), named_arguments(appends[0])["k"]) as emit:
        # Inductor updates the tensors in place, and in one launch, only if they all take the same step.
        by_step: dict[str, list[_Counter]] = {}
        for counter in distinct:
            by_step.setdefault(str(value(counter.step)), []).append(counter)
        for alike in by_step.values():
            emit.keep(emit(add_to_each, [counter.tensor for counter in alike], alike[0].step))
        if unknown:  # One reduction: Inductor would put one for each layer in a kernel that takes minutes to compile.
            checks.append(emit("all", emit(torch.cat, unknown)))
        # After the update: a read before it could be fused with one counter's, and race with the others'.
        for append, counter in counters.items():
            last = _last_start(emit, append, emit.size(named_arguments(append)["k"], 2))
            checks.append(_is_within(emit, emit("sub", counter.tensor, counter.step), last))
        emit.keep(emit(assert_on_device, functools.reduce(functools.partial(emit, "logical_and"), checks), OVERFLOW))
    for counter in distinct:
        editor.erase(counter.advance)


def _last_start(emit: Emitter, append: Node, tokens: Node | int) -> Node:
    return emit(operator.sub, emit.size(named_arguments(append)["k_cache"], 2), tokens)


def _is_within(emit: Emitter, positions: Node, last: Node) -> Node:
    return emit("logical_and", emit("ge", positions, 0), emit("le", positions, last))


def _counter_behind(positions: Node, append: Node, effects: Effects) -> _Counter | None:
    """The counter in `arange(tokens) + counter`, if it is then advanced once and not looked at again."""
    total = find(unreshaped(positions), "add")
    for offsets, counter in either_order(total):
        if not total or not counts_from_zero(offsets):
            continue
        if not is_tensor(counter) or counter.op != "placeholder" or rank(counter) or dtype(counter) != torch.int64:
            continue
        steps = (*_copies(positions, total.node), *_copies(offsets, strip(offsets)))
        if value(counter).device != value(positions).device or any(map(effects.writers, steps)):
            return None
        writers = list(effects.writers(counter))
        advance = parse(writers[0]) if len(writers) == 1 else None
        if not advance or advance.name != "add" or advance.input is not counter:
            return None
        if type(value(advance["other"])) not in (int, torch.SymInt):
            return None
        reads_later = any(user > advance.node for alias in effects.aliases(counter) for user in alias.users)
        in_order = total.node < advance.node and effects.region(advance.node) == effects.region(append)
        return _Counter(counter, advance.node, advance["other"]) if in_order and not reads_later else None
    return None


def _copies(node: Node, origin: Node) -> Iterator[Node]:
    """The views and copies that lead from `origin` to `node`, with both ends."""
    yield node
    while node is not origin and (call := parse(node)):
        yield (node := call.input)
