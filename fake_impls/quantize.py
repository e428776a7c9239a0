"""Rounding activations and weights to 8 bits, for the scaled products."""

import torch
from torch import Tensor

from opweld.fake_impls import norm
from opweld.fake_impls.checks import Checks, absent, empty

E4M3 = torch.float8_e4m3fn
FORMATS = {"fp8": E4M3, "fp8-block128": E4M3, "fp8-exact": E4M3, "fp8-exact-block128": E4M3, "int8": torch.int8}
SCALE_BLOCK = 128
SMALLEST_SCALE = 2.0**-126


def quantize_rows(x: Tensor, format: str, static_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Round each row to 8 bits, so that it is near `codes * scales`. It has no gradient.

    Rows are independent. One that is not finite gets a scale of NaN, which makes its products NaN.

    Args:
        x: [..., inputs].
        format: "fp8" is e4m3 with the least power of two that holds the row. "fp8-exact" and "int8" scale the row's
            largest magnitude to 448 or to 127. With "-block128", either FP8 format has a scale for every 128 inputs.
        static_scale: One float32, which takes the place of each row's own. Larger values saturate.

    Returns:
        `(codes, scales)`. The codes have x's shape, and the scales are float32 [..., 1] or [..., ceil(inputs / 128)].
    """
    checks = Checks("quantize_rows", x.device)
    checks.tensor("x", x)
    return codes_and_scales(checks, x, format, static_scale)


def norm_quantize(
    x: Tensor,
    format: str,
    eps: float,
    center: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    scale_offset: float = 1.0,
    out_dtype: torch.dtype | None = None,
    static_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`quantize_rows` of an RMS, layer or modulated norm, in the norm's kernel. It has no gradient.

    Args:
        x, eps, center, weight, bias: As in `modulated_norm`.
        weight_offset, round_before_weight: As in `rms_norm`.
        residual, gate: The norm is of `residual + gate * x`.
        scale, shift, scale_offset: As in `modulated_norm`, if there is a `scale`.
        out_dtype: What the norm is rounded to first; by default its input's dtype.
        format, static_scale: As in `quantize_rows`.

    Returns:
        `(codes, scales, sum)`. Without a residual, the sum is empty.
    """
    checks = norm.check_norm("norm_quantize", x, residual, x.shape[-1:], weight, bias, eps, out_dtype)
    norm.check_modulation(checks, x, gate=gate, scale=scale, shift=shift)
    if gate is not None and residual is None:
        raise checks.refuse("residual", None, "given along with gate")
    total = absent(x) if residual is None else empty(x, dtype=torch.promote_types(x.dtype, residual.dtype))
    return *codes_and_scales(checks, x, format, static_scale), total


def quantize_blocks(x: Tensor, rows: int = 128, transposed_rows: int = 0) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Round a matrix and its transpose to e4m3 in one pass, with a power of two for each block. It has no gradient.

    Hopper multiplies 8-bit operands only along their contiguous dimension, so backward needs the transposes.

    Args:
        x: [M, N], or a stack [E, M, N].
        rows, transposed_rows: The rows of a block in x and in its transpose: 1, 128, or 0 to leave it out. A block
            has 128 columns.

    Returns:
        `(codes, scales, transposed_codes, transposed_scales)`, of which those left out are empty. The transposed codes
        are [N, M] with M rounded up to a multiple of 128, and are 0 there.
    """
    checks = Checks("quantize_blocks", x.device)
    checks.tensor("x", x)
    if x.dim() not in (2, 3):
        raise checks.refuse("x", f"of shape {list(x.shape)}", "a matrix or a stack of them")
    for name, count in (("rows", rows), ("transposed_rows", transposed_rows)):
        if count not in (0, 1, SCALE_BLOCK):
            raise checks.refuse(name, count, f"0, 1 or {SCALE_BLOCK}")
    *stack, M, N = x.shape
    transposed = (*stack, N, blocks_in(M) * SCALE_BLOCK)
    return *blocks_and_scales(x, x.shape, rows), *blocks_and_scales(x, transposed, transposed_rows)


def is_by_blocks(format: str) -> bool:
    return format.endswith("-block128")


def has_powers_of_two(format: str) -> bool:
    return format in ("fp8", "fp8-block128")


def blocks_in(size: int) -> int:
    return (size + SCALE_BLOCK - 1) // SCALE_BLOCK


def blocks_and_scales(like: Tensor, shape: tuple[int, ...], rows: int) -> tuple[Tensor, Tensor]:
    if not rows:
        return absent(like, E4M3), absent(like, torch.float32)
    *stack, M, N = shape
    return empty(like, shape, E4M3), empty(like, (*stack, (M + rows - 1) // rows, blocks_in(N)), torch.float32)


def codes_and_scales(checks: Checks, like: Tensor, format: str, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    checks.choice("format", format, FORMATS)
    if like.dim() == 0 or like.shape[-1] == 0:
        raise checks.refuse("x", f"of shape {list(like.shape)}", "of shape [..., inputs], with 1 input or more")
    check_static_scale(checks, static_scale)
    if static_scale is not None and is_by_blocks(format):
        raise checks.refuse("static_scale", "given", "None for a format by blocks")
    return empty_rows(like, like.shape, format)


def check_static_scale(checks: Checks, static_scale: Tensor | None) -> None:
    checks.tensor("static_scale", static_scale, (torch.float32,))
    if static_scale is not None and static_scale.numel() != 1:
        raise checks.refuse("static_scale", f"of shape {list(static_scale.shape)}", "one number")


def empty_rows(like: Tensor, shape: tuple[int, ...], format: str) -> tuple[Tensor, Tensor]:
    count = blocks_in(shape[-1]) if is_by_blocks(format) else 1
    return empty(like, shape, FORMATS[format]), empty(like, (*shape[:-1], count), torch.float32)
