"""A quantised matrix, or a stack of them, packed for the kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opweld import custom_ops  # noqa: F401  (registers the ops)
from opweld.custom_ops.gemm.quantized.packing import BYTE_SCALE_DTYPES, FP8_NAN, pack
from opweld.custom_ops.gemm.quantized.rounding import WIDE, Rounded, check_activations, check_format, round_matrix
from opweld.custom_ops.gemm.quantized.row_packing import obstacle_to_rows, pack_rows
from opweld.fake_impls.checks import FLOATS, Checks
from opweld.fake_impls.weight_layout import BITS


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix [outputs, inputs] of 4- or 8-bit weights, or a stack [experts, outputs, inputs], packed for the kernels.

    Make one with `QuantizedWeight.quantize` or `QuantizedWeight.from_codes`. `linear`, `linear_swiglu`, `fused_moe` and
    `group_gemm` take it in place of a dense weight. `torch.save` and `torch.load` take it as it is, and later releases
    read what this one saves.

    Attributes:
        data: The packed bytes.
        layout: The format and its version, such as "v1:int4:group128:bfloat16:zeros".
        outputs, inputs: The sizes of the matrix.
    """

    data: Tensor
    layout: str
    outputs: int
    inputs: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense weight."""
        return (*self.data.shape[:-2], self.outputs, self.inputs)

    @staticmethod
    @torch.no_grad()
    def quantize(weight: Tensor, format: str, activations: str = WIDE) -> "QuantizedWeight":
        """Round a finite dense weight to the nearest values of a format, ties to even.

        Args:
            weight: [outputs, inputs] or [experts, outputs, inputs], of any sizes. A row's last group may be short.
            format: "int4" or "int8", either with "-groupN" for a multiple of 16, "fp8", "fp8-block128", "nvfp4" or
                "mxfp4". "int4" has groups of 128, and "int8" and "fp8" a scale for each output.
            activations: "fp8" with either FP8 format, or "int8" with "int8", has products of more than 32 rows round
                their input too, and run on the 8-bit tensor cores.
        """
        check_format(format)
        check_activations(format, activations)
        checks = Checks("QuantizedWeight.quantize", weight.device)
        checks.tensor("weight", weight)
        if weight.dim() not in (2, 3) or weight.numel() == 0:
            raise checks.refuse("weight", f"of shape {list(weight.shape)}", "a matrix or a stack of them, not empty")
        if weight.dim() == 3:
            return QuantizedWeight.stack([QuantizedWeight.quantize(matrix, format, activations) for matrix in weight])
        if not weight.isfinite().all():
            raise checks.refuse("weight", "infinite or NaN in places", "finite")
        return QuantizedWeight.from_codes(*round_matrix(weight, format), rounds_input=activations != WIDE)

    @staticmethod
    @torch.no_grad()
    def from_codes(
        codes: Tensor,
        kind: str,
        scales: Tensor,
        group_size: int | None = None,
        zeros: Tensor | None = None,
        global_scale: Tensor | float | None = None,
        rounds_input: bool = False,
        input_scale: Tensor | float | None = None,
    ) -> "QuantizedWeight":
        """Pack the matrix `(codes - zeros) * scales * global_scale`, with no rounding. All must be finite.

        Args:
            codes: uint8 [outputs, inputs], one code in each.
            kind: "int4" or "int8", whose codes are unsigned; or "fp4" or "fp8", whose codes are the bits of e2m1 or
                e4m3.
            scales: [outputs, ceil(inputs / group_size)], or [outputs, 1] without a `group_size`. They are floats,
                `float8_e4m3fn` or `float8_e8m0fnu`.
            zeros: uint8, shaped as `scales`. Without them, the zero point of integers is 8 or 128.
            global_scale: One number, or one for each output.
            rounds_input: Products of more than 32 rows round their input to the codes' kind. That must be "fp8", with a
                scale for each output or for each block of 128 x 128, or "int8", with one for each output.
            input_scale: With `rounds_input`, a positive number that takes the place of each row's own scale.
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
        rounded = Rounded(codes, kind, scales, group_size, zeros, channel_scales)
        static_scale = None if input_scale is None else torch.as_tensor(input_scale, dtype=torch.float32)
        if static_scale is not None and not (
            rounds_input and static_scale.numel() == 1 and 0 < static_scale < math.inf
        ):
            raise checks.refuse("input_scale", static_scale.tolist(), "one positive number, along with rounds_input")
        if rounds_input and (obstacle := obstacle_to_rows(rounded)):
            raise checks.refuse("rounds_input", True, f"False, since {obstacle}")
        data, layout = pack_rows(rounded, static_scale) if rounds_input else pack(*rounded)
        return QuantizedWeight(data, layout.name, outputs, inputs)

    @staticmethod
    def stack(weights: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """The weight of experts, from each expert's matrix. All must have one layout and shape."""
        kinds = {(weight.layout, weight.shape) for weight in weights}
        if len(kinds) != 1 or weights[0].data.dim() != 2:
            raise ValueError(f"opweld.QuantizedWeight.stack: needs matrices of one layout and shape, not {kinds}")
        return replace(weights[0], data=torch.stack([weight.data for weight in weights]))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense weight, in `dtype`."""
        return torch.ops.opweld.dequantize(self.data, self.layout, self.outputs, self.inputs, dtype)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """This weight on `device`."""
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
