"""The quantisers in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.custom_ops.layers.norm import reference as norm
from opweld.fake_impls.checks import accumulator_dtype
from opweld.fake_impls.quantize import FORMATS, SCALE_BLOCK, SMALLEST_SCALE, blocks_in, has_powers_of_two, is_by_blocks


def quantize_rows(x: Tensor, format: str, static_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The experts' reference gives a `static_scale` for each row."""
    size = SCALE_BLOCK if is_by_blocks(format) else x.shape[-1]
    blocks = F.pad(x.float(), (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))
    scales = _scales(blocks.abs().amax(-1), format, static_scale)
    return _encode(blocks * (1 / scales)[..., None], format).flatten(-2)[..., : x.shape[-1]], scales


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
) -> tuple[Tensor, Tensor, Tensor | None]:
    if residual is not None:
        update = x if gate is None else x.to(accumulator_dtype(x)) * gate
        x = (residual + update).to(torch.promote_types(x.dtype, residual.dtype))
    normed = norm.standardize(x, 1, eps, center)
    if round_before_weight:
        normed = normed.to(x.dtype).to(normed.dtype)
    normed = norm.affine(norm.affine(normed, weight, bias, weight_offset), scale, shift, scale_offset)
    return *quantize_rows(normed.to(out_dtype or x.dtype), format, static_scale), None if residual is None else x


def quantize_blocks(x: Tensor, rows: int = 128, transposed_rows: int = 0) -> tuple[Tensor | None, ...]:
    return *_blocks(x, rows), *_blocks(F.pad(x.mT, (0, -x.shape[-2] % SCALE_BLOCK)), transposed_rows)


def dequantized(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """For any of the shapes that the scaled products' scales can have."""
    wide = torch.promote_types(dtype, torch.float32)
    scales = scales[(None,) * (codes.dim() - scales.dim())]
    for dim in range(-min(codes.dim(), 2), 0):
        if scales.shape[dim] not in (1, codes.shape[dim]):
            scales = scales.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, codes.shape[dim])
    return (codes.to(wide) * scales.to(wide)).to(dtype)


def rounded_rows(x: Tensor, format: str, static_scale: Tensor | None = None) -> Tensor:
    """The values that x's codes stand for. The gradient passes straight through."""
    rounded = dequantized(*quantize_rows(x.detach(), format, static_scale), x.dtype)
    return rounded + (x - x.detach()) if x.requires_grad else rounded


def _blocks(x: Tensor, rows: int) -> tuple[Tensor | None, Tensor | None]:
    if not rows:
        return None, None
    M, N = x.shape[-2:]
    padded = F.pad(x.float(), (0, -N % SCALE_BLOCK, 0, -M % rows))
    blocks = padded.unflatten(-1, (blocks_in(N), SCALE_BLOCK)).unflatten(-3, (padded.shape[-2] // rows, rows))
    scales = _scales(blocks.abs().amax((-3, -1), keepdim=True), "fp8", None)
    return _encode(blocks * (1 / scales), "fp8").reshape(padded.shape)[..., :M, :N], scales.squeeze((-3, -1))


def _scales(peaks: Tensor, format: str, static_scale: Tensor | None) -> Tensor:
    if static_scale is not None:
        scales = static_scale.float().reshape(-1, 1) if static_scale.numel() > 1 else static_scale.float().flatten()
    elif has_powers_of_two(format):
        mantissas, exponents = torch.frexp(peaks.clamp(min=SMALLEST_SCALE))
        scales = ((exponents + (mantissas > 448 / 512) + 127 - 9).clamp(min=1) << 23).view(torch.float32)
    else:
        scales = peaks / peaks.new_tensor(_largest(format))  # By a number, a GPU would multiply by its reciprocal.
    return scales.clamp(min=SMALLEST_SCALE).where(peaks.isfinite(), torch.nan)


def _encode(values: Tensor, format: str) -> Tensor:
    values = values.nan_to_num().clamp(-_largest(format), _largest(format))
    return (values.round() if format == "int8" else values).to(FORMATS[format])


def _largest(format: str) -> float:
    return 127.0 if format == "int8" else 448.0
