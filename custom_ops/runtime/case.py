"""An op's entry in the table of cases, from which its tests and benchmarks are generated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from opweld.custom_ops.runtime.registration import Op
from opweld.custom_ops.runtime.torch_internals import OpOverload

Arguments = dict[str, Any]
Option = TypeVar("Option")

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Draw(Protocol):
    """The choices that a sample is built from. The tests answer them with hypothesis."""

    dtype: torch.dtype
    """The dtype under test."""

    def choice(self, *options: Option) -> Option: ...

    def integer(self, lowest: int, highest: int) -> int: ...

    def floats(self, shape: Sequence[int], dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
        """Normal values, in a drawn layout."""

    def integers(self, shape: Sequence[int], lowest: int, highest: int) -> Tensor:
        """Uniform int32 or int64 values, in a drawn layout."""

    def lay_out(self, values: Tensor) -> Tensor:
        """The same values on the device under test, with drawn strides and alignment."""


class Cost(NamedTuple):
    bytes_moved: int
    """Each input read once and each output written once."""
    operations: int
    """Floating-point operations of the matrix products; 0 for an op that memory bounds."""


class Waived(Enum):
    """What is not asked of an op for some extreme values."""

    PROPAGATION = auto()
    """That it is NaN or infinite wherever torch is. It must still be right wherever torch is finite."""
    CONTAINMENT = auto()
    """That it is finite anywhere, once torch's first output is not. Its finite entries must still be right."""
    GRADIENTS = auto()
    """That its gradients are accurate. They must still be finite."""
    ALL = auto()
    """The call is run, and not compared."""


class Exemption(NamedTuple):
    waived: Waived
    values: str
    """A pattern for the start of what `opweld verify` calls them, such as "large values in q"."""
    reason: str
    dtypes: Sequence[torch.dtype] = KERNEL_DTYPES


NOT_FINITE = "(NaN|infinity|minus infinity)"


@dataclass(frozen=True)
class OpCase:
    op: OpOverload
    reference: Callable[..., Any]
    summary: str
    sample: Callable[[Draw], Arguments]
    """Small arguments, by keyword, that reach every path of the kernels."""
    workloads: Mapping[str, Callable[[torch.device], Arguments]]
    """Arguments at the sizes that models have."""
    differentiable: Sequence[str] = ()
    measure: Callable[[Arguments], Cost] | None = None
    """The forward cost, where it is more than moving every tensor once."""
    private_outputs: Sequence[int] = ()
    """Positions of outputs that only the op's own backward reads."""
    stored: Sequence[str] = ()
    """Floating-point arguments whose dtype is that of a storage format, whatever the dtype under test."""
    mutates: Sequence[str] = ()
    frozen_by: Sequence[str] = ()
    """Arguments that make a call one for inference, with no gradients."""
    forward_only: Sequence[str] = ()
    """Workloads that have no gradient, though the op has."""
    sums_stored_output: bool = False
    """Whether backward takes a sum from the stored output, so that its terms have that dtype and not float32."""
    exemptions: Sequence[Exemption] = ()
    decode: Callable[..., tuple[Tensor | None, ...]] | None = None
    """From outputs that are codes and scales to the values that they stand for, which are compared in their place."""

    @staticmethod
    def of(registered: Op, *fields: Any, **named: Any) -> "OpCase":
        summary = (registered.fake.__doc__ or "").partition("\n")[0]
        named["mutates"] = registered.mutates
        return OpCase(registered.overload, registered.reference, summary, *fields, **named)

    @property
    def name(self) -> str:
        return self.op.name().removeprefix("opweld::")

    def leaves_in(self, arguments: Arguments) -> list[str]:
        """The arguments of this call that have a gradient. A boolean mask has none, where an additive one does."""
        given = (name for name in self.differentiable if arguments.get(name) is not None)
        return [name for name in given if arguments[name].is_floating_point()]

    def cost(self, arguments: Arguments) -> Cost:
        if self.measure is not None:
            return self.measure(arguments)
        meta = {name: value.to("meta") if isinstance(value, Tensor) else value for name, value in arguments.items()}
        outputs = self.op(**meta)
        return Cost(bytes_of(*arguments.values(), *(outputs if isinstance(outputs, tuple) else [outputs])), 0)


def bytes_of(*values: Any) -> int:
    return sum(value.numel() * value.element_size() for value in values if isinstance(value, Tensor))


def normal(device: torch.device, *shape: int, scale: float = 1.0) -> Tensor:
    """Random bfloat16 data for a workload."""
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=scale)
