"""A layer's three products, each on operands that one pass has rounded in both orientations.

Backward rounds the weight again. Kept from forward, its codes would take a byte for each parameter, and FSDP could not
shard them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.custom_ops.gemm.dense import epilogue as dense
from opweld.custom_ops.gemm.scaled.gemm import multiply
from opweld.custom_ops.gemm.scaled.operands import Epilogue, Layer, Output, Scaled
from opweld.custom_ops.layers.quantize.launchers import quantize_blocks
from opweld.fake_impls import quantize as fake
from opweld.fake_impls.experts import is_transposed
from opweld.fake_impls.quantize import SCALE_BLOCK


def rounded_weight(weight: Tensor, bias: Tensor | None = None) -> Layer:
    """Of a matrix or a stack, which is read along whichever dimension is contiguous."""
    if is_transposed(weight if weight.dim() == 3 else weight[None]):
        outputs = fake.quantize_blocks(stored := weight.transpose(-1, -2), 0, SCALE_BLOCK)
        quantize_blocks(outputs, stored, 0, SCALE_BLOCK)
        return Layer.of(outputs[2][..., : weight.shape[-1]], outputs[3], bias)
    quantize_blocks(outputs := fake.quantize_blocks(weight), weight, SCALE_BLOCK, 0)
    return Layer.of(*outputs[:2], bias)


def fp8_linear_forward(outputs: tuple[Tensor, ...], x: Tensor, *rest: Any) -> None:
    (up, activation, keep_input), K = rest[6:], x.shape[-1]
    if not x.numel():
        return
    rows = Scaled(*fake.empty_rows(x, (x.numel() // K, K), "fp8-block128"))
    gating = None if up is None else (up.reshape(-1, K), activation)
    quantize_blocks((*rows, *outputs[3:]), x.reshape(-1, K), 1, SCALE_BLOCK * keep_input, gating=gating)
    layers = [
        rounded_weight(weight, bias)
        for weight, bias in zip(rest[0:6:2], rest[1:6:2], strict=True)
        if weight is not None
    ]
    multiply([Output(out) for out in outputs[: len(layers)]], rows, layers)


def fits(layers: Sequence[dense.Layer]) -> bool:
    """Whether Hopper's kernel takes them in one launch, forward and backward."""
    sizes = [size for weight, _ in layers for size in weight.shape]
    biases = {None if bias is None else bias.stride() for _, bias in layers}
    return all(size % 16 == 0 and size > SCALE_BLOCK for size in sizes) and biases in ({None}, {(1,)})


def project(
    outs: Sequence[Tensor],
    layers: Sequence[dense.Layer],
    x: Tensor,
    epilogue: dense.Epilogue = dense.Epilogue(),  # noqa: B008  (it is immutable)
    extension: dense.Extension | None = None,
) -> None:
    """As the dense layers' product, with x and the weights rounded first."""
    quantize_blocks(rounded := fake.quantize_blocks(x, 1, 0), x, 1, 0)
    own = Epilogue(epilogue.function, epilogue.up and rounded_weight(*epilogue.up), epilogue.residual)
    weights = [rounded_weight(*layer) for layer in layers]
    multiply([Output(out) for out in outs], Scaled(*rounded[:2]), weights, own, extension=extension)


def fp8_linear_backward(
    outputs: tuple[Tensor, Tensor],
    grad: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    transposed: Tensor | None,
    transposed_scales: Tensor,
    input_grad: bool,
) -> None:
    (grad_x, grad_weight), rows = outputs, grad.reshape(-1, grad.shape[-1])
    if not grad.numel():
        torch.zero_(grad_weight)
        return
    wanted = (int(input_grad), int(transposed is not None))
    quantize_blocks(rounded := fake.quantize_blocks(rows, *wanted), rows, *wanted)
    if input_grad:
        layer = rounded_weight(weight.transpose(0, 1))
        multiply([Output(grad_x)], Scaled(*rounded[:2]), [layer], Epilogue(residual=residual))
    if transposed is not None:
        multiply([Output(grad_weight)], Scaled(*rounded[2:]), [Layer.of(transposed, transposed_scales, None)])
