"""A quantised matrix, or a stack of them, packed for the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opweld import custom_ops  # noqa: F401  (registers the ops)
from opweld.custom_ops.gemm.quantized.packing import BYTE_SCALE_DTYPES, FP8_NAN, pack
from opweld.custom_ops.gemm.quantized.rounding import round_matrix
from opweld.fake_impls.checks import FLOATS, Checks
from opweld.fake_impls.weight_layout import BITS


@dataclass(frozen=True)
class QuantizedWeight:
    """Stands for a dense weight [outputs, inputs], or [experts, outputs, inputs].

    The four fields are all there is to it, and `layout` carries the format's version.
    """

    data: Tensor
    layout: str
    outputs: int
    inputs: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-2], self.outputs, self.inputs)

    @staticmethod
    @torch.no_grad()
    def quantize(weight: Tensor, format: str) -> "QuantizedWeight":
        """Round to nearest. format: "int4", "int8", either with "-groupN", "fp8", "fp8-block128", "nvfp4", "mxfp4"."""
        checks = Checks("QuantizedWeight.quantize", weight.device)
        checks.tensor("weight", weight)
        if weight.dim() not in (2, 3) or weight.numel() == 0:
            raise checks.refuse("weight", f"of shape {list(weight.shape)}", "a matrix or a stack of them, not empty")
        if weight.dim() == 3:
            return QuantizedWeight.stack([QuantizedWeight.quantize(matrix, format) for matrix in weight])
        if not weight.isfinite().all():
            raise checks.refuse("weight", "infinite or NaN in places", "finite")
        return QuantizedWeight.from_codes(*round_matrix(weight, format))

    @staticmethod
    @torch.no_grad()
    def from_codes(
        codes: Tensor,
        kind: str,
        scales: Tensor,
        group_size: int | None = None,
        zeros: Tensor | None = None,
        global_scale: Tensor | float | None = None,
    ) -> "QuantizedWeight":
        """Pack the matrix `(codes - zeros) * scales * global_scale`, with no rounding.

        codes: uint8 [outputs, inputs], one code in each: unsigned for the `kind` "int4" or "int8", and the bits of
            e2m1 or e4m3 for "fp4" or "fp8".
        scales: [outputs, ceil(inputs / group_size)], or [outputs, 1] without a `group_size`. Beside floats, they may
            be `float8_e4m3fn` or `float8_e8m0fnu`.
        zeros: uint8, of the shape of `scales`. Integer codes without them have the zero point 8 or 128.
        global_scale: one number, or one for each output.
        """
        checks = Checks("QuantizedWeight.from_codes", codes.device)
        checks.choice("kind", kind, BITS)
        checks.tensor("codes", codes, (torch.uint8,), ("outputs", "inputs"))
        if codes.numel() == 0:
            raise checks.refuse("codes", f"of shape {list(codes.shape)}", "of 1 output and 1 input or more")
        if group_size is not None and group_size < 1:
            raise checks.refuse("group_size", group_size, "positive, or None")
        outputs, inputs = codes.shape
        checks.tensor("scales", scales, (*FLOATS, *BYTE_SCALE_DTYPES), (outputs, -(-inputs // (group_size or inputs))))
        checks.tensor("zeros", zeros, (torch.uint8,), scales.shape)
        channel_scales = torch.as_tensor(1.0 if global_scale is None else global_scale, dtype=torch.float64)
        if channel_scales.numel() not in (1, outputs):
            raise checks.refuse("global_scale", f"{channel_scales.numel()} numbers", f"1 or {outputs}")
        channel_scales = channel_scales.to(codes.device).flatten().expand(outputs)
        _check_values(checks, kind, codes, zeros, scales, channel_scales)
        data, layout = pack(codes, kind, scales, group_size, zeros, channel_scales)
        return QuantizedWeight(data, layout.name, outputs, inputs)

    @staticmethod
    def stack(weights: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """The weight of experts, from each expert's matrix."""
        kinds = {(weight.layout, weight.shape) for weight in weights}
        if len(kinds) != 1 or weights[0].data.dim() != 2:
            raise ValueError(f"opweld.QuantizedWeight.stack: needs matrices of one layout and shape, not {kinds}")
        return replace(weights[0], data=torch.stack([weight.data for weight in weights]))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.ops.opweld.dequantize(self.data, self.layout, self.outputs, self.inputs, dtype)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        return replace(self, data=self.data.to(device=device))


def _check_values(
    checks: Checks, kind: str, codes: Tensor, zeros: Tensor | None, scales: Tensor, global_scales: Tensor
) -> None:
    """The kernels decode by bit operations, which would turn each of these into some wrong number."""
    for name, fields in {"codes": codes, "zeros": zeros}.items():
        if fields is not None and (largest := int(fields.max())) >= 2 ** BITS[kind]:
            raise checks.refuse(name, f"up to {largest}", f"below {2 ** BITS[kind]} for {kind}")
    if kind == "fp8" and (codes & FP8_NAN == FP8_NAN).any():
        raise checks.refuse("codes", "NaN in places", "finite")
    for name, values in {"scales": scales.double(), "global_scale": global_scales}.items():
        if not values.isfinite().all():
            raise checks.refuse(name, "infinite or NaN in places", "finite")
    if scales.dtype == torch.float8_e4m3fn and (scales.double() < 0).any():
        raise checks.refuse("scales", "negative in places", "0 or more in float8_e4m3fn")


# So that `torch.load`, which by default builds only tensors, reads a saved one.
torch.serialization.add_safe_globals([QuantizedWeight])
