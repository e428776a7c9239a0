"""The marlin products, and the order of their weights, in plain torch."""

import torch
from torch import Tensor

from opweld.custom_ops.gemm.quantized.packing import codes_of, reinterpret, split_fields, tiles_of
from opweld.fake_impls.marlin import ACROSS, bits_of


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
    out = _swapped(inputs, batch_first) @ dense(weights, scales, zeros, group_size, format, inputs.dtype)
    return _swapped(out if bias is None else out + bias[..., None, :].to(out.dtype), batch_first)


def marlin_w8a16(
    inputs: Tensor,
    weights: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    group_size: int = -1,
    format: str = "k16n16",
    batch_first: bool = True,
) -> Tensor:
    return marlin_w4a16(inputs, weights, scales, None, bias, group_size, format, batch_first)


def marlin_backward(
    grad: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int, format: str, batch_first: bool
) -> Tensor:
    matrices = dense(weights, scales, zeros, group_size, format, grad.dtype)
    return _swapped(_swapped(grad, batch_first) @ matrices.mT, batch_first)


def tiled(codes: Tensor, bits: int) -> Tensor:
    """Unsigned codes, uint8 [B, K, N], as the ops' weights."""
    return reinterpret(tiles_of(codes.mT, bits).transpose(1, 2), torch.int32)


def nibbles(words: Tensor) -> Tensor:
    """int32 [..., n] as uint8 [..., 8n], the lowest first."""
    return split_fields(reinterpret(words, torch.uint8), 4)


def dense(
    weights: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int, format: str, dtype: torch.dtype
) -> Tensor:
    """W [B, K, N], rounded once."""
    bits, across, exact = bits_of(format), format.endswith(ACROSS), torch.promote_types(dtype, torch.float32)
    codes = codes_of(reinterpret(weights, torch.uint8).transpose(1, 2), bits).to(exact)
    codes = codes if across else codes.mT

    def spread(values: Tensor) -> Tensor:
        return values if group_size == -1 else values.repeat_interleave(group_size, 1)[:, : codes.shape[1]]

    codes = codes - (2 ** (bits - 1) if zeros is None else spread(nibbles(zeros)))
    matrices = (codes * spread(scales if scales.dim() == 3 else scales[:, None])).to(dtype)
    return matrices.mT if across else matrices


def _swapped(tensor: Tensor, batch_first: bool) -> Tensor:
    return tensor if batch_first else tensor.transpose(0, 1)
