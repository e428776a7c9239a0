"""The output layer's products, a slice of the classes at a time.

Cutting the classes, and not the tokens, writes each row of the weight's gradient once. What is summed over the slices
is x's gradient, which is far smaller. They run on cuBLAS, unless only the device knows how many tokens count.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opweld.custom_ops.common.products import unrounded_linear
from opweld.custom_ops.gemm.dense import tiled
from opweld.fake_impls.checks import empty


@dataclass(frozen=True)
class Head:
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    count: Tensor | None = None
    """Of the tokens that matter, which come first. The others' rows of each product are left unwritten."""

    def slices(self, width: int) -> list[slice]:
        return [slice(first, min(first + width, len(self.weight))) for first in range(0, len(self.weight), width)]

    def logits(self, buffer: Tensor, classes: slice) -> Tensor:
        out, weight = part_of(buffer, len(self.x), classes), self.weight[classes]
        bias = None if self.bias is None else self.bias[classes]
        if self.count is not None and self.x.numel():
            tiled.multiply_bounded(out, self.x, weight, bias, self.count, "M")
            return out
        return torch.mm(self.x, weight.T, out=out) if bias is None else torch.addmm(bias, self.x, weight.T, out=out)

    def towards_x(self, grads: Tensor, classes: slice) -> Tensor:
        """In float32."""
        if self.count is None or not self.x.numel():
            return unrounded_linear(grads, self.weight[classes].T)
        out = empty(self.x, dtype=torch.float32)
        tiled.multiply_bounded(out, grads, self.weight[classes].T, None, self.count, "M")
        return out

    def counted(self, rows: Tensor) -> Tensor:
        if self.count is None:
            return rows
        return rows.where(torch.arange(len(rows), device=rows.device)[:, None] < self.count, 0)

    def backward(
        self, outputs: Sequence[Tensor], needs: Sequence[bool], width: int, gradient_of: Callable[[slice], Tensor]
    ) -> None:
        """`outputs` are the gradients of x, the weight and the bias, of which the first two may not be needed."""
        (grad_x, grad_weight, grad_bias), (needs_x, needs_weight), total = outputs, needs, None
        for classes in self.slices(width):
            grads = gradient_of(classes)
            if needs_x and self.count is None and width >= len(self.weight):
                torch.mm(grads, self.weight, out=grad_x)
            elif needs_x:
                total = self.towards_x(grads, classes) if total is None else total.add_(self.towards_x(grads, classes))
            if needs_weight and self.count is not None and self.x.numel():
                tiled.multiply_bounded(grad_weight[classes], grads.T, self.x.T, None, self.count, "K")
            elif needs_weight:
                torch.mm(grads.T, self.x, out=grad_weight[classes])
            if self.bias is not None:
                grad_bias[classes] = self.counted(grads).sum(0)
        if total is not None:
            grad_x.copy_(self.counted(total))


def part_of(buffer: Tensor, rows: int, classes: slice) -> Tensor:
    """A contiguous matrix for these classes' logits."""
    width = classes.stop - classes.start
    return buffer.view(-1)[: rows * width].view(rows, width)
