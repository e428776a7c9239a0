"""Example values that are copied from those of an equal call, since running an op on fake tensors is slow."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opweld.graph_passes.compat.torch_internals import Symbolic, expression, is_plain, storage_ids, symbols, tree_leaves
from opweld.graph_passes.compat.tracer_internals import SHARED_TRACES, Opaque, fake_like, new_memory

_BY_VALUE = (type(None), type(...), bool, int, float, complex, str)
_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)


def frozen(argument: Any, numbers: dict[Node, int] | None = None) -> Hashable:
    """Equal only for arguments that mean the same, which 1, 1.0 and True do not. A node becomes its number."""
    if isinstance(argument, Node):
        return "node", numbers[argument] if numbers else None
    if isinstance(argument, _BY_VALUE + _OF_TORCH):
        return repr(argument)
    if isinstance(argument, tuple | list):
        return type(argument), *(frozen(item, numbers) for item in argument)
    if isinstance(argument, Symbolic):
        return expression(argument)
    if isinstance(argument, slice):
        return slice, frozen((argument.start, argument.stop, argument.step), numbers)
    if isinstance(argument, dict):
        return dict, frozen(tuple(argument.items()), numbers)
    return argument if isinstance(argument, Opaque) else Opaque(argument)


def modes() -> Hashable:
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *autocast


def layouts_of(examples: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """All that tracing can tell of plain tensors, with which of them share memory."""
    memories = list(map(storage_ids, examples))
    return [
        (x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad, memories.index(memory))
        for x, memory in zip(examples, memories, strict=True)
    ]


def tensors_in(example: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(example) if isinstance(leaf, Tensor)]


class Copier:
    """Given each input with its counterpart, copies what was computed from them. Copies share memory as those did."""

    def __init__(self, inputs: Iterable[tuple[Tensor, Tensor]]) -> None:
        pairs = list(inputs)
        self._tensors = {id(old): new for old, new in pairs}
        self._memories = {key: new.untyped_storage() for old, new in pairs for key in storage_ids(old)}

    def __call__(self, example: Any) -> Any:
        if isinstance(example, tuple | list) and not isinstance(example, torch.Size):
            items = list(map(self, example))
            return type(example)(*items) if hasattr(example, "_make") else type(example)(items)
        if not isinstance(example, Tensor):
            return example
        if id(example) not in self._tensors:
            (key,) = storage_ids(example)
            if key not in self._memories:
                self._memories[key] = new_memory()
            self._tensors[id(example)] = fake_like(example, self._memories[key])
        return self._tensors[id(example)]


def run_once(op: Callable[..., Any], args: Any, kwargs: Any, memo: dict[Hashable, Any]) -> Any:
    """`op(*args, **kwargs)` on fake tensors. `memo` lasts as long as the graph."""
    given = (*args, *kwargs.values())
    operands = [each for each in given if isinstance(each, Tensor)]
    if torch.is_grad_enabled() or not all(map(is_plain, operands)) or not SHARED_TRACES.is_on:
        return op(*args, **kwargs)
    others = [... if isinstance(each, Tensor) else each for each in given]
    key = op, frozen((others, list(kwargs), layouts_of(operands))), modes()
    if key in memo:
        earlier, result = memo[key]
        return Copier(zip(earlier, operands, strict=True))(result)
    result = op(*args, **kwargs)
    if _symbols_in(tensors_in(result)) <= _symbols_in(operands).union(*map(symbols, given)):
        memo[key] = operands, result
    return result


def _symbols_in(examples: Sequence[Tensor]) -> set[Any]:
    return {symbol for example in examples for size in example.shape for symbol in symbols(size)}
