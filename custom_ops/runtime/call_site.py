"""A call in generated code, whose arguments differ from one time to the next in their addresses alone."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.runtime.launch import launches_are_intercepted
from opweld.custom_ops.runtime.replay import ALIGNMENT, Run
from opweld.custom_ops.runtime.torch_internals import dispatcher_is_observed


class CallSite:
    """Goes straight to its replay. To find that by the arguments' signature takes as long as the launch."""

    def __init__(self, call: Callable[..., Any], settled: Callable[[Sequence[Any]], Run | None]) -> None:
        self._call, self._settled = call, settled
        self._replay: Run | None = None
        self._tensors: list[int] | None = None

    def direct(self, *arguments: Any) -> Any:
        if self._tensors is None:
            self._tensors = [index for index, value in enumerate(arguments) if isinstance(value, Tensor)]
        # Inductor does not check the alignment of a weight, whose `data` may have been replaced.
        addresses = functools.reduce(operator.or_, [arguments[index].data_ptr() for index in self._tensors])
        if addresses % ALIGNMENT or dispatcher_is_observed() or launches_are_intercepted():
            return self._call(*arguments)
        if self._replay:
            return self._replay(arguments)
        result = self._call(*arguments)
        if arguments[0].dtype != torch.float32:  # Its products follow a global setting.
            self._replay = self._settled(arguments)
        return result
