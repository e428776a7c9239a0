"""Registration of the layers with adapters: the steps, and the differentiable ops that are made of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.gemm.lora import launchers, reference
from opweld.custom_ops.gemm.lora.steps import MLP, Layers, Stage
from opweld.custom_ops.runtime.registration import Op, composite
from opweld.fake_impls import lora as fake
from opweld.fake_impls.checks import Checks, absent
from opweld.fake_impls.lora import MLP_PREFIXES, PREFIXES, Group, Layer

lora_down = Op(fake.lora_down, reference.lora_down, launchers.lora_down)
adapted_linear = Op(fake.adapted_linear, reference.adapted_linear, launchers.adapted_linear)
adapted_linear_backward = Op(
    fake.adapted_linear_backward, reference.adapted_linear_backward, launchers.adapted_linear_backward
)


@composite
def lora_noise(x: Tensor, adapters: int, inputs: int) -> Tensor:
    """The random words for the dropout of adapters with so many inputs, on the rows of x."""
    return torch.randint(-(2**31), 2**31, fake.noise_shape(x, adapters, inputs), dtype=torch.int32, device=x.device)


@composite
def lora_linear(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    a: Tensor | None = None,
    b: Tensor | None = None,
    second_weight: Tensor | None = None,
    second_bias: Tensor | None = None,
    second_a: Tensor | None = None,
    second_b: Tensor | None = None,
    third_weight: Tensor | None = None,
    third_bias: Tensor | None = None,
    third_a: Tensor | None = None,
    third_b: Tensor | None = None,
    scales: Sequence[float] | None = None,
    layout: str | None = None,
    outputs: Sequence[int] | None = None,
    fp8: bool = False,
    rounds_adapters: bool = False,
    noise: Tensor | None = None,
    dropout_p: float = 0.0,
    up: Tensor | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    x_again: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Up to three linear layers with LoRA adapters on one input: x, or with `up` the gated activation of the two.

    `x_again` has the values of x, and is kept for backward in its place.
    """
    stage = stage_of(locals())
    results = [*Layers.apply(stage, _kept(x, x_again), x, up, *stage.tensors), absent(x), absent(x)]
    return results[0], results[1], results[2]


@composite
def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_a: Tensor | None = None,
    gate_b: Tensor | None = None,
    up_a: Tensor | None = None,
    up_b: Tensor | None = None,
    down_a: Tensor | None = None,
    down_b: Tensor | None = None,
    scales: Sequence[float] | None = None,
    layout: str | None = None,
    outputs: Sequence[int] | None = None,
    fp8: bool = False,
    rounds_adapters: bool = False,
    noise: Tensor | None = None,
    down_noise: Tensor | None = None,
    dropout_p: float = 0.0,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    x_again: Tensor | None = None,
) -> Tensor:
    """A gated MLP with optional LoRA adapters, whose backward takes the gate's derivative in its first product."""
    first, second = stages_of(locals())
    tensors = (*first.tensors, *second.tensors)
    trains = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, *tensors))
    return MLP.apply(first, second, trains, _kept(x, x_again), x, *tensors)


def _kept(x: Tensor, x_again: Tensor | None) -> Tensor:
    Checks("lora_linear", x.device).tensor("x_again", x_again, (x.dtype,), x.shape)
    return (x if x_again is None else x_again).detach()


def stage_of(call: Mapping[str, Any]) -> Stage:
    """From the arguments of `lora_linear`."""
    given = [prefix for prefix in PREFIXES if call[f"{prefix}weight"] is not None or call[f"{prefix}b"] is not None]
    return _stage(call, _layers(call, PREFIXES[: max(len(given), 1)]), call["noise"], call["up"] is not None)


def stages_of(call: Mapping[str, Any]) -> tuple[Stage, Stage]:
    """From the arguments of `gated_mlp`."""
    layers = _layers(call, MLP_PREFIXES)
    return _stage(call, layers[:2], call["noise"], False), _stage(call, layers[2:], call["down_noise"], True)


def _stage(call: Mapping[str, Any], layers: list[Layer], noise: Tensor | None, is_gated: bool) -> Stage:
    gating = (call["activation"], call["alpha"], call["limit"], call["up_offset"]) if is_gated else None
    group = Group(layers, call["layout"], call["fp8"], gating)
    return Stage(group, noise, call["dropout_p"] if group.adapted else 0.0, call["rounds_adapters"])


def _layers(call: Mapping[str, Any], prefixes: Sequence[str]) -> list[Layer]:
    checks = Checks("lora_linear", call["x"].device)
    tensors = [[call[prefix + name] for name in Layer._fields[:4]] for prefix in prefixes]
    if call["outputs"] is None and (call["layout"] or any(each[0] is None and each[3] is None for each in tensors)):
        raise checks.refuse("outputs", None, "given, unless each layer has a dense weight or an adapter")
    outputs = call["outputs"] or [(b if weight is None else weight).shape[0] for weight, _, _, b in tensors]
    scales = call["scales"] or [1.0] * len(prefixes)
    if not len(outputs) == len(scales) == len(prefixes):
        raise checks.refuse("scales or outputs", "of another length", f"one for each of {len(prefixes)} layers")
    return [Layer(*own, *rest) for own, *rest in zip(tensors, scales, outputs, strict=True)]
