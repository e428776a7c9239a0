"""The steps of linear layers that share an input and may have low-rank adapters.

A layer is `x @ weight.T + bias + scale * dropout(x) @ a.T @ b.T`. Without a weight, its bias is the whole result
of a base layer that has run elsewhere. `low` is [adapters, rows, padded rank]: each `dropout(x) @ a.T`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opweld.fake_impls.checks import Checks, absent, accumulator_dtype, empty
from opweld.fake_impls.dense import check_input
from opweld.fake_impls.glu import check_activation
from opweld.fake_impls.quantized import check_weight

PREFIXES = ("", "second_", "third_")
MLP_PREFIXES = ("gate_", "up_", "down_")
MAX_RANK = 1024
RANK_STEP = 16

Gating = tuple[str, float, float | None, float]


class Layer(NamedTuple):
    weight: Any
    bias: Any
    a: Any
    b: Any
    scale: float
    outputs: int


class Group(NamedTuple):
    """The arguments that `adapted_linear` and its backward share."""

    layers: list[Layer]
    layout: str | None
    fp8: bool
    gating: Gating | None

    @staticmethod
    def of(arguments: Sequence[Any]) -> "Group":
        scales, outputs, layout, fp8, *gating = arguments[12:20]
        layers = [Layer(*arguments[4 * n : 4 * n + 4], scales[n], width) for n, width in enumerate(outputs)]  # type: ignore[call-arg]
        return Group(layers, layout, fp8, tuple(gating) if gating[0] else None)

    @property
    def tensors(self) -> list[Tensor | None]:
        return [*(tensor for layer in self.layers for tensor in layer[:4]), *[None] * (12 - 4 * len(self.layers))]

    @property
    def arguments(self) -> tuple[Any, ...]:
        scales, outputs = [layer.scale for layer in self.layers], [layer.outputs for layer in self.layers]
        return *self.tensors, scales, outputs, self.layout, self.fp8, *(self.gating or (None, 1.0, None, 0.0))

    @property
    def adapted(self) -> list[int]:
        """The layers that have an adapter."""
        return [index for index, layer in enumerate(self.layers) if layer.a is not None]


def lora_down(
    x: Tensor,
    a: Tensor,
    second_a: Tensor | None,
    third_a: Tensor | None,
    rounds_adapters: bool,
    noise: Tensor | None,
    dropout_p: float,
) -> Tensor:
    """The `low` of up to three adapters on x."""
    checks, factors = check_input("lora_linear", x, None, None), [f for f in (a, second_a, third_a) if f is not None]
    for factor in factors:
        checks.tensor("an adapter's a", factor, (x.dtype, accumulator_dtype(x)), ("rank", x.shape[-1]))
        checks.dtype("another adapter's a", factor.dtype, (a.dtype,))
        checks.between("an adapter's rank", len(factor), 1, MAX_RANK)
    _check_dropout(checks, x, len(factors), noise, dropout_p)
    rank = -(-max(map(len, factors)) // RANK_STEP) * RANK_STEP
    return empty(x, (len(factors), x.numel() // x.shape[-1], rank), x.dtype if rounds_adapters else a.dtype)


def adapted_linear(
    x: Tensor,
    low: Tensor | None,
    keeps_projections: bool,
    weight: Tensor | None,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    second_weight: Tensor | None,
    second_bias: Tensor | None,
    second_a: Tensor | None,
    second_b: Tensor | None,
    third_weight: Tensor | None,
    third_bias: Tensor | None,
    third_a: Tensor | None,
    third_b: Tensor | None,
    scales: Sequence[float],
    outputs: Sequence[int],
    layout: str | None,
    fp8: bool,
    activation: str | None,
    alpha: float,
    limit: float | None,
    up_offset: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The layers' results. With an activation there are two layers, and the third result is their gated activation."""
    tensors = (weight, bias, a, b, second_weight, second_bias, second_a, second_b, third_weight, third_bias, third_a)
    group = _checked(x, low, (*tensors, third_b, scales, outputs, layout, fp8, activation, alpha, limit, up_offset))
    results = [empty(x, (*x.shape[:-1], width)) for width in outputs]
    if group.gating:
        if len(outputs) != 2 or outputs[0] != outputs[1]:
            raise Checks("gated_mlp", x.device).refuse("the up layer", "of another width", "as wide as the gate")
        results = [*(results if keeps_projections else (absent(x), absent(x))), empty(results[0])]
    return (*results, absent(x), absent(x))[:3]  # type: ignore[return-value]


def adapted_linear_backward(
    grad: Tensor,
    second_grad: Tensor | None,
    third_grad: Tensor | None,
    x: Tensor,
    up: Tensor | None,
    low: Tensor | None,
    noise: Tensor | None,
    dropout_p: float,
    needs_x: bool,
    needs_activated: bool,
    weight: Tensor | None,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    second_weight: Tensor | None,
    second_bias: Tensor | None,
    second_a: Tensor | None,
    second_b: Tensor | None,
    third_weight: Tensor | None,
    third_bias: Tensor | None,
    third_a: Tensor | None,
    third_b: Tensor | None,
    scales: Sequence[float],
    outputs: Sequence[int],
    layout: str | None,
    fp8: bool,
    activation: str | None,
    alpha: float,
    limit: float | None,
    up_offset: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gradients for x and `up`, the layers' input if that is their gated activation, and each a's and b's gradient.

    It reads no bias. Here the activation comes before the layers, and is computed again.
    """
    tensors = (weight, None, a, b, second_weight, None, second_a, second_b, third_weight, None, third_a, third_b)
    settings = (scales, outputs, layout, fp8, activation, alpha, limit, up_offset)
    group, checks = _checked(x, low, (*tensors, *settings), has_results=False), Checks("lora_linear", x.device)
    for each, width in zip((grad, second_grad, third_grad), outputs, strict=False):
        checks.tensor("a gradient", each, (x.dtype,), (*x.shape[:-1], width))
    checks.tensor("up", up, (x.dtype,), x.shape)
    _check_dropout(checks, x, len(group.adapted), noise, dropout_p)
    is_gated = group.gating is not None
    wanted = (needs_x or is_gated, is_gated, is_gated and (needs_activated or low is not None))
    factors = (a, b, second_a, second_b, third_a, third_b)
    return (  # type: ignore[return-value]
        *(empty(x) if is_wanted else absent(x) for is_wanted in wanted),
        *(absent(x) if factor is None else empty(factor) for factor in factors),
    )


def _checked(x: Tensor, low: Tensor | None, arguments: Sequence[Any], has_results: bool = True) -> Group:
    checks, inputs = check_input("lora_linear", x, None, None), x.shape[-1]
    checks.between("the number of layers", len(arguments[13]), 1, 3)
    checks.between("the number of scales", len(arguments[12]), len(arguments[13]), len(arguments[13]))
    group = Group.of(arguments)
    for prefix, layer in zip(PREFIXES, group.layers, strict=False):
        checks.between(f"the number of {prefix}weight's outputs", layer.outputs, 1, 2**30)
        if (layer.weight is None) != (group.layers[0].weight is None):
            raise checks.refuse(f"{prefix}weight", "given for some layers", "given for all or none")
        if layer.weight is None:
            if layer.a is None or (has_results and layer.bias is None):
                raise checks.refuse(f"{prefix}weight", None, "given, or else a base layer's result and an adapter")
            checks.tensor(f"{prefix}bias", layer.bias, (x.dtype,), (*x.shape[:-1], layer.outputs))
        else:
            checks.tensor(f"{prefix}bias", layer.bias, (x.dtype,), (layer.outputs,))
            if group.layout:
                check_weight(checks, f"{prefix}weight", layer.weight, group.layout, layer.outputs, inputs)
            else:
                dtypes = (x.dtype, accumulator_dtype(x)) if group.fp8 else (x.dtype,)
                checks.tensor(f"{prefix}weight", layer.weight, dtypes, (layer.outputs, inputs))
        if (layer.a is None) != (layer.b is None):
            raise checks.refuse(f"one of {prefix}a and {prefix}b", None, "given along with the other")
        if layer.a is not None:
            checks.tensor(f"{prefix}a", layer.a, shape=("rank", inputs))
            checks.tensor(f"{prefix}b", layer.b, (layer.a.dtype,), (layer.outputs, len(layer.a)))
    if (low is None) != (not group.adapted):
        raise checks.refuse("low", "None" if low is None else "given", "given if there are adapters, and only then")
    checks.tensor("low", low, (x.dtype, accumulator_dtype(x)), (len(group.adapted), x.numel() // inputs, "rank"))
    if group.gating:
        check_activation(checks, *group.gating[:3])
    return group


def _check_dropout(checks: Checks, x: Tensor, adapters: int, noise: Tensor | None, dropout_p: float) -> None:
    checks.share("dropout_p", dropout_p)
    if noise is None and dropout_p:
        raise checks.refuse("noise", None, "given along with dropout_p")
    checks.tensor("noise", noise, (torch.int32,), noise_shape(x, adapters))


def noise_shape(x: Tensor, adapters: int, inputs: int | None = None) -> tuple[int, int]:
    """Each adapter has a word for each row of x, and then for each input."""
    return adapters, x.numel() // x.shape[-1] + (inputs or x.shape[-1])
