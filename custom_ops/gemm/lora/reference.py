"""Layers with adapters in plain torch, as PEFT computes them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.common.dropout import dropout_mask, keep_scale
from opweld.custom_ops.gemm.fp8.reference import linear as fp8_linear
from opweld.custom_ops.gemm.quantized.reference import dequantize
from opweld.custom_ops.layers.glu.reference import gated_activation
from opweld.custom_ops.runtime.registration import reference_gradients
from opweld.fake_impls.lora import RANK_STEP, Group


def lora_down(x: Tensor, *rest: Any) -> Tensor:
    factors, (rounds_adapters, noise, dropout_p) = [factor for factor in rest[:3] if factor is not None], rest[3:]
    rows, lows = x.reshape(-1, x.shape[-1]).to(x.dtype if rounds_adapters else factors[0].dtype), []
    rank = -(-max(map(len, factors)) // RANK_STEP) * RANK_STEP
    for index, a in enumerate(factors):
        kept = rows * dropout_mask(noise[index], len(rows), dropout_p) * keep_scale(dropout_p) if dropout_p else rows
        lows.append(F.pad(F.linear(kept, a.to(rows.dtype)), (0, rank - len(a))))
    return torch.stack(lows)


def adapted_linear(x: Tensor, low: Tensor | None, keeps_projections: bool, *rest: Any) -> tuple[Tensor | None, ...]:
    group = Group.of(rest)
    results: list[Any] = _results(x, low, group)
    if group.gating:
        gate, up = results
        results = [*(results if keeps_projections else (None, None)), gated_activation(gate, up, *group.gating)]
    return (*results, None, None)[:3]


def _results(x: Tensor, low: Tensor | None, group: Group) -> list[Tensor]:
    results, lows = [], iter(() if low is None else low)
    for weight, bias, _, b, scale, outputs in group.layers:
        if weight is None:
            result: Any = 0 if bias is None else bias
        else:
            weight = dequantize(weight, group.layout, outputs, x.shape[-1], x.dtype) if group.layout else weight
            result = (fp8_linear if group.fp8 else F.linear)(x, weight, bias)
        if b is not None:
            own = next(lows)[:, : b.shape[1]]
            result = (result + F.linear(own, b.to(own.dtype)).view(*x.shape[:-1], outputs) * scale).to(x.dtype)
        results.append(result)
    return results


def layers(x: Tensor, group: Group, rounds_adapters: bool, noise: Tensor | None, dropout_p: float) -> list[Tensor]:
    """The results of a group, whatever its gating."""
    factors = [*(group.layers[index].a for index in group.adapted), None, None][:3]
    return _results(x, lora_down(x, *factors, rounds_adapters, noise, dropout_p) if group.adapted else None, group)


def adapted_linear_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    grads, (x, up, low, noise, dropout_p, needs_x, needs_activated) = arguments[:3], arguments[3:10]
    group, rounds_adapters = Group.of(arguments[10:]), low is not None and low.dtype == x.dtype

    def forward(x: Tensor, up: Tensor, *factors: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(group.layers, factors[0::2], factors[1::2], strict=False)
        own = group._replace(layers=[layer._replace(bias=None, a=a, b=b) for layer, a, b in pairs])
        return tuple(
            layers(gated_activation(x, up, *own.gating) if own.gating else x, own, rounds_adapters, noise, dropout_p)
        )

    factors: Sequence[Any] = [tensor for index, tensor in enumerate(group.tensors) if index % 4 > 1]
    grad_x, grad_up, *of_factors = reference_gradients(forward, (x, up, *factors), grads)
    activated = gated_activation(x, up, *group.gating) if group.gating and (needs_activated or group.adapted) else None
    return grad_x if needs_x or group.gating else None, grad_up, activated, *of_factors
