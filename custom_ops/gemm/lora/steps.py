"""Autograd over the steps of layers with adapters.

They are separate ops so that a checkpointed layer computes again only those that backward reads. An MLP's last product
is not among them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.lora import Group

_ops = torch.ops.opweld


class Stage(NamedTuple):
    """Layers on one input. With a gating, that input is the activation of a gate and an up layer."""

    group: Group
    noise: Tensor | None
    dropout_p: float
    rounds_adapters: bool

    def without_tensors(self) -> "Stage":
        return self.with_tensors([None] * 13)

    def with_tensors(self, tensors: Sequence[Any]) -> "Stage":
        return self._replace(group=Group.of((*tensors[:12], *self.group.arguments[12:])), noise=tensors[12])

    @property
    def tensors(self) -> list[Tensor | None]:
        return [*self.group.tensors, self.noise]

    def forward(self, x: Tensor, gating: Any = None, keeps: bool = False) -> tuple[Sequence[Tensor], Tensor | None]:
        """The results and `low`. This `gating` follows the layers."""
        group, low = self.group._replace(gating=gating), None
        if group.adapted:
            factors = [*(group.layers[index].a for index in group.adapted), None, None][:3]
            low = _ops.lora_down(x, *factors, self.rounds_adapters, self.noise, self.dropout_p)
        return _ops.adapted_linear(x, low, keeps, *group.arguments), low

    def backward(
        self, grads: Sequence[Tensor], x: Tensor, up: Tensor | None, low: Tensor | None, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """`needs` and the result are for x, `up`, and this stage's tensors. The weights' gradients go to cuBLAS."""
        group, operands = self.group, (x, up, low, self.noise, self.dropout_p, needs[0], any(needs[2:14:4]))
        grads = [grad.contiguous() for grad in grads]  # A sum's is expanded, which TMA cannot read.
        found = _ops.adapted_linear_backward(*[*grads, None, None][:3], *operands, *group.arguments)
        rows = (found[2] if group.gating else x).reshape(-1, x.shape[-1]) if any(needs[2:14:4]) else x
        gradients = [*found[:2]]
        for index, (layer, grad) in enumerate(zip(group.layers, grads, strict=True)):
            flat, (needs_weight, needs_bias) = grad.reshape(-1, layer.outputs), needs[2 + 4 * index : 4 + 4 * index]
            of_bias = grad if layer.weight is None or not needs_bias else flat.sum(0, dtype=accumulator_dtype(x))
            gradients += flat.T @ rows if needs_weight else None, of_bias, *found[3 + 2 * index : 5 + 2 * index]
        gradients += [None] * (len(needs) - len(gradients))
        return [gradient if is_needed else None for gradient, is_needed in zip(gradients, needs, strict=True)]

    @property
    def saved(self) -> list[Tensor | None]:
        """A bias may be a base layer's whole result."""
        return [None if index % 4 == 1 else tensor for index, tensor in enumerate(self.tensors)]


class Layers(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stage: Stage, kept: Tensor, x: Tensor, up: Tensor | None, *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        stage = stage.with_tensors(tensors)
        results, low = stage.forward(_ops.gated_activation(x, up, *stage.group.gating) if stage.group.gating else x)
        ctx.stage = stage.without_tensors()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(kept, up, low, *stage.saved)
        return tuple(results[: len(stage.group.layers)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """A layer whose result has no gradient gets none, and not zeros, which an optimizer would take a step with."""
        (x, up, low, *tensors), needs, filled = ctx.saved_tensors, [*ctx.needs_input_grad[2:]], []
        for index, (layer, grad) in enumerate(zip(ctx.stage.group.layers, grads, strict=True)):
            filled.append(x.new_zeros(*x.shape[:-1], layer.outputs) if grad is None else grad)
            if grad is None:
                needs[2 + 4 * index : 6 + 4 * index] = [False] * 4
        return None, None, *ctx.stage.with_tensors(tensors).backward(filled, x, up, low, needs)


class MLP(torch.autograd.Function):
    """It keeps the two projections, and not their activation."""

    @staticmethod
    def forward(
        ctx: Any, first: Stage, second: Stage, keeps: bool, kept: Tensor, x: Tensor, *tensors: Tensor | None
    ) -> Tensor:
        first, second = first.with_tensors(tensors[:13]), second.with_tensors(tensors[13:])
        (gate, up, activated), low = first.forward(x, second.group.gating, keeps)
        (out, *_), second_low = second.forward(activated)
        ctx.stages = first.without_tensors(), second.without_tensors()
        ctx.save_for_backward(kept, gate, up, low, second_low, *first.saved, *second.saved)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate, up, low, second_low, *tensors), (needs_x, *needs) = ctx.saved_tensors, ctx.needs_input_grad[4:]
        first, second = ctx.stages[0].with_tensors(tensors[:13]), ctx.stages[1].with_tensors(tensors[13:])
        grad_gate, grad_up, *of_second = second.backward(grads, gate, up, second_low, [True, True, *needs[13:]])
        grad_x, _, *of_first = first.backward((grad_gate, grad_up), x, None, low, [needs_x, False, *needs[:13]])
        return None, None, None, None, grad_x, *of_first, *of_second
