"""Batched products by the call contract of ixformer's `marlin_*`: out[b] = inputs[b] @ W[b], with W [K, N]."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import Checks, empty
from opweld.fake_impls.weight_layout import TILE_INPUTS

TILE_INTS = 64
ACROSS = "_grouped_n"
FORMATS = {4: ("k16n32", "k16n32" + ACROSS), 8: ("k16n16", "k16n16" + ACROSS)}
SCALE_DTYPES = {4: (torch.float16, torch.bfloat16), 8: (torch.float32,)}


def marlin_w4a16(
    inputs: Tensor,
    weights: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None = None,
    group_size: int = -1,
    format: str = "k16n32",
    batch_first: bool = True,
) -> Tensor:
    """A batch of products with 4-bit weights, `(code - zero) * scale`."""
    return _product("marlin_w4a16", 4, inputs, weights, scales, zeros, bias, group_size, format, batch_first)


def marlin_w8a16(
    inputs: Tensor,
    weights: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    group_size: int = -1,
    format: str = "k16n16",
    batch_first: bool = True,
) -> Tensor:
    """A batch of products with int8 weights, `code * scale`."""
    return _product("marlin_w8a16", 8, inputs, weights, scales, None, bias, group_size, format, batch_first)


def marlin_backward(
    grad: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int, format: str, batch_first: bool
) -> Tensor:
    """Gradient of marlin_w4a16 or marlin_w8a16 for the inputs."""
    checks = Checks("marlin_backward", grad.device)
    batch, depth, width = _check_weights(checks, bits_of(format), weights, scales, zeros, group_size, format)
    checks.tensor("grad", grad, shape=(batch, "M", width) if batch_first else ("M", batch, width))
    return empty(grad, (*grad.shape[:2], depth))


def bits_of(format: str) -> int:
    return 4 if format in FORMATS[4] else 8


def strip_of(bits: int) -> int:
    return TILE_INTS * 32 // bits // TILE_INPUTS


def _product(
    op: str,
    bits: int,
    inputs: Tensor,
    weights: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    group_size: int,
    format: str,
    batch_first: bool,
) -> Tensor:
    checks = Checks(op, inputs.device)
    batch, depth, width = _check_weights(checks, bits, weights, scales, zeros, group_size, format)
    checks.tensor("inputs", inputs, shape=(batch, "M", depth) if batch_first else ("M", batch, depth))
    checks.tensor("bias", bias, shape=(width,) if bias is not None and bias.dim() == 1 else (batch, width))
    return empty(inputs, (*inputs.shape[:2], width))


def _check_weights(
    checks: Checks, bits: int, weights: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int, format: str
) -> tuple[int, int, int]:
    """Returns B, K and N."""
    strip = strip_of(bits)
    checks.choice("format", format, FORMATS[bits])
    checks.tensor("weights", weights, (torch.int32,), ("B", "K / 16", f"N / {strip}", TILE_INTS))
    batch, depth, width = weights.shape[0], weights.shape[1] * TILE_INPUTS, weights.shape[2] * strip
    if depth == 0 or width == 0:
        raise checks.refuse("weights", f"of shape {list(weights.shape)}", "of one tile or more")
    grouped, other, unit = (width, depth, strip) if format.endswith(ACROSS) else (depth, width, TILE_INPUTS)
    if group_size != -1 and (group_size < 1 or group_size % unit):
        raise checks.refuse("group_size", group_size, f"-1 or a multiple of {unit}")
    groups = 1 if group_size == -1 else -(-grouped // group_size)
    flat = group_size == -1 and scales.dim() == 2
    checks.tensor("scales", scales, SCALE_DTYPES[bits], (batch, other) if flat else (batch, groups, other))
    checks.tensor("zeros", zeros, (torch.int32,), (batch, groups, other // 8))
    return batch, depth, width
