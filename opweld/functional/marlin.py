"""W4A16 and W8A16 products with the signatures of ixformer's `marlin_*` functions."""

import torch
from torch import Tensor

from opweld.custom_ops.gemm.marlin.reference import nibbles, tiled
from opweld.custom_ops.gemm.quantized.packing import join_fields, reinterpret
from opweld.fake_impls.checks import Checks
from opweld.fake_impls.marlin import ACROSS, FORMATS, SCALE_DTYPES, strip_of
from opweld.fake_impls.weight_layout import TILE_INPUTS

_ops = torch.ops.opweld

_DEFAULT_ORDERS = {"gptq": "01234567", "awq": "02461357", "gptq" + ACROSS: "02461357"}


def marlin_w4a16(
    inputs: Tensor,
    weights: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None = None,
    group_size: int = -1,
    format: str = "k16n32",
    batch_first: bool = True,
    outputs: Tensor | None = None,
) -> Tensor:
    """A batched W4A16 product with the signature of ixformer's function: `out[b] = inputs[b] @ W[b] + bias`.

    `W[b]` is [K, N], and stands for `(code - zero) * scale`. The inputs and the bias have gradients.

    Args:
        inputs: [B, M, K], or [M, B, K] without `batch_first`. The result has the same order.
        weights: int32 [B, K/16, N/32, 64], from `marlin_w4_weight_repack`.
        scales, zeros: 16-bit [B, K/G, N] and int32 [B, K/G, N/8]. Zeros of None stand for 8.
        bias: [N] or [B, N].
        group_size: G: -1 for a single group, or a multiple of 16.
        format: "k16n32"; or "k16n32_grouped_n", in which G is a multiple of 32, the scales are [B, N/G, K] and the
            zeros [B, N/G, K/8].
        outputs: If it is given, it is filled by a copy and returned.
    """
    result = _ops.marlin_w4a16(inputs, weights, scales, zeros, bias, group_size, format, batch_first)
    return _filled("marlin_w4a16", "outputs", outputs, result)


def marlin_w8a16(
    inputs: Tensor,
    weights: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    group_size: int = -1,
    format: str = "k16n16",
    batch_first: bool = True,
    outputs: Tensor | None = None,
) -> Tensor:
    """A batched W8A16 product with the signature of ixformer's function: `out[b] = inputs[b] @ W[b] + bias`.

    `W[b]` is [K, N], and stands for `code * scale`. The inputs and the bias have gradients.

    Args:
        inputs: [B, M, K], or [M, B, K] without `batch_first`. The result has the same order.
        weights: int32 [B, K/16, N/16, 64], from `marlin_w8_weight_repack`.
        scales: float32 [B, K/G, N].
        bias: [N] or [B, N].
        group_size: G: -1 for a single group, or a multiple of 16.
        format: "k16n16"; or "k16n16_grouped_n", in which the scales are [B, N/G, K].
        outputs: If it is given, it is filled by a copy and returned.
    """
    result = _ops.marlin_w8a16(inputs, weights, scales, bias, group_size, format, batch_first)
    return _filled("marlin_w8a16", "outputs", outputs, result)


def marlin_w4_weight_repack(
    weights: Tensor,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    weight_format: str = "gptq",
    reformat: str = "k16n32",
    pack_order: str = "default",
    repack_weight: Tensor | None = None,
    *,
    gptq_v1: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Reorder 4-bit weights for `marlin_w4a16`, into opweld's tiles, which are not ixformer's.

    Args:
        weights: int32 [B, K/8, N], or [B, K, N/8] for "awq". K is a multiple of 16, and N of 32.
        scales, zeros: Shaped as `marlin_w4a16` takes them. Zeros are true zero points, as in GPTQ v2.
        weight_format: "gptq", "awq" or "gptq_grouped_n".
        reformat: The format to repack for: "k16n32" or "k16n32_grouped_n".
        pack_order: Digit i names the element in nibble i, in the weights and in the zeros. It is "01234567", the
            default for "gptq", or "02461357", the default for the others.
        repack_weight: If it is given, the repacked weights are copied into it.
        gptq_v1: The zeros are stored less one, as in GPTQ's first checkpoint format.

    Returns:
        `(weights, scales, zeros)` if it was given both scales and zeros, and else the weights alone. The scales keep
        their natural order, and the zeros have their nibbles in order.
    """
    checks = Checks("marlin_w4_weight_repack", weights.device)
    checks.choice("weight_format", weight_format, _DEFAULT_ORDERS)
    checks.choice("reformat", reformat, FORMATS[4])
    checks.choice("pack_order", pack_order, ("default", "01234567", "02461357"))
    checks.tensor(
        "weights", weights, (torch.int32,), ("B", "K", "N / 8") if weight_format == "awq" else ("B", "K / 8", "N")
    )
    order = _DEFAULT_ORDERS[weight_format] if pack_order == "default" else pack_order
    codes = _in_order(weights, order) if weight_format == "awq" else _in_order(weights.mT, order).mT
    along = _check_sizes(checks, 4, codes, scales, reformat)
    checks.tensor(
        "zeros", zeros, (torch.int32,), (len(codes), "groups" if scales is None else scales.shape[1], along // 8)
    )
    if zeros is not None and scales is None and (gptq_v1 or order != "01234567"):
        raise checks.refuse("scales", None, "given along with zeros that need repacking, or those are not returned")
    repacked = _filled(checks.op, "repack_weight", repack_weight, tiled(codes, 4))
    if scales is None or zeros is None:
        return repacked
    # Version 1 subtracted from the whole word, so a zero point of 0 borrowed from its neighbour.
    zeros = _in_order(zeros + 0x11111111 if gptq_v1 else zeros, order)
    return repacked, scales.contiguous(), reinterpret(join_fields(zeros, 4), torch.int32)


def marlin_w8_weight_repack(
    weights: Tensor, scales: Tensor | None = None, weight_format: str = "int8", reformat: str = "k16n16"
) -> Tensor | tuple[Tensor, Tensor]:
    """Reorder 8-bit weights for `marlin_w8a16`, into opweld's tiles, which are not ixformer's.

    Args:
        weights: int8 [B, K, N], with K and N multiples of 16.
        scales: Shaped as `marlin_w8a16` takes them. They keep their order.
        weight_format: "int8".
        reformat: The format to repack for: "k16n16" or "k16n16_grouped_n".

    Returns:
        `(weights, scales)` if it was given scales, and else the weights alone.
    """
    checks = Checks("marlin_w8_weight_repack", weights.device)
    checks.choice("weight_format", weight_format, ("int8",))
    checks.choice("reformat", reformat, FORMATS[8])
    checks.tensor("weights", weights, (torch.int8,), ("B", "K", "N"))
    _check_sizes(checks, 8, weights, scales, reformat)
    repacked = tiled(weights.view(torch.uint8) ^ 0x80, 8)
    return repacked if scales is None else (repacked, scales.contiguous())


def _in_order(words: Tensor, order: str) -> Tensor:
    places = [order.index(str(element)) for element in range(8)]
    return nibbles(words).unflatten(-1, (-1, 8))[..., places].flatten(-2)


def _check_sizes(checks: Checks, bits: int, codes: Tensor, scales: Tensor | None, format: str) -> int:
    """Returns the length of a row of scales."""
    batch, depth, width = codes.shape
    if depth % TILE_INPUTS or width % strip_of(bits) or 0 in (depth, width):
        raise checks.refuse("[K, N]", [depth, width], f"positive multiples of {TILE_INPUTS} and {strip_of(bits)}")
    along = depth if format.endswith(ACROSS) else width
    flat = scales is not None and scales.dim() == 2 and bits == 8
    checks.tensor("scales", scales, SCALE_DTYPES[bits], (batch, along) if flat else (batch, "groups", along))
    return along


def _filled(op: str, name: str, given: Tensor | None, result: Tensor) -> Tensor:
    Checks(op, result.device).tensor(name, given, (result.dtype,), result.shape)
    return result if given is None else given.copy_(result)
