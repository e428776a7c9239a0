"""The scaled ops' arguments, as the operands of `gemm.multiply`."""

from typing import Any

from torch import Tensor

from opweld.custom_ops.common.activations.glu import NO_GATING, gating_arguments
from opweld.custom_ops.gemm.scaled.gemm import multiply
from opweld.custom_ops.gemm.scaled.operands import Epilogue, Layer, Output, Scaled


def scaled_linear(out: Tensor, x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, *rest: Any) -> None:
    _, bias, residual, activation, gate = rest
    epilogue = Epilogue(NO_GATING | {"ACTIVATION": activation}, None, residual, gate)
    multiply([Output(out)], Scaled(x, x_scales), [Layer.of(weight, weight_scales, bias)], epilogue)


def scaled_qkv(outs: tuple[Tensor, Tensor, Tensor], x: Tensor, x_scales: Tensor, *rest: Any) -> None:
    given = zip(outs, rest[0:6:2], rest[1:6:2], rest[7:], strict=True)
    outputs, layers = zip(
        *((Output(out), Layer.of(*layer)) for out, *layer in given if layer[0] is not None), strict=True
    )
    multiply(outputs, Scaled(x, x_scales), layers)


def scaled_gate_up(out: Tensor, x: Tensor, x_scales: Tensor, *rest: Any) -> None:
    _project(Output(out), Scaled(x, x_scales), *rest)


def scaled_linear_quantize(outputs: tuple[Tensor, Tensor], x: Tensor, x_scales: Tensor, *rest: Any) -> None:
    _project(Output(outputs[0], rest[4], outputs[1], rest[-1]), Scaled(x, x_scales), *rest[:-1])


def _project(out: Output, x: Scaled, weight: Tensor, scales: Tensor, up_weight: Tensor | None, *rest: Any) -> None:
    up_scales, _, bias, up_bias, *gating = rest
    if up_weight is None:
        epilogue = Epilogue(NO_GATING | {"ACTIVATION": gating[0]})
    else:
        epilogue = Epilogue(gating_arguments(*gating), Layer.of(up_weight, up_scales, up_bias))
    multiply([out], x, [Layer.of(weight, scales, bias)], epilogue)
