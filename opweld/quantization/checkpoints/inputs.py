"""How a checkpoint rounds the inputs of its layers, and whether the 8-bit tensor cores can follow it."""

import re
import warnings
from collections import defaultdict
from dataclasses import replace

from torch import Tensor

from opweld.custom_ops.gemm.quantized.row_packing import obstacle_to_rows
from opweld.quantization.checkpoints.matrix import Codes, Reader, Stored
from opweld.quantization.checkpoints.outline import Outline
from opweld.quantization.checkpoints.refusals import listed
from opweld.quantized_weight import QuantizedWeight

_CALIBRATED = re.compile(
    r"(?P<module>.+)(?:\.(?P<part>(?:input|output|q|k|v|kv|prob)_(?:scale|global_scale|zero_point))|[._]activation_scale)"
)


def rounding_inputs(reader: Reader, kind: str | None, static: bool = False) -> Reader:
    """The reader, for layers whose inputs the checkpoint rounds to `kind`, such as "fp8" or "asymmetric int8"."""

    def read(stored: Stored) -> Codes:
        return replace(reader(stored), input_kind=kind, input_is_static=static)

    return read


class Inputs:
    """Takes the calibrated scales out of `tensors`. If not `wanted`, every layer keeps 16-bit activations."""

    def __init__(self, tensors: dict[str, Tensor], outline: Outline, wanted: bool) -> None:
        self.wanted = wanted
        self.scales: dict[str, Tensor] = {}
        self.obstacles: dict[str, list[str]] = defaultdict(list)
        for key in list(tensors):
            if (found := _CALIBRATED.fullmatch(key)) and not outline.target(key):
                scale = tensors.pop(key)
                if found["part"] in (None, "input_scale"):
                    self.scales[found["module"]] = scale

    def pack(self, codes: Codes, *names: str, expert: int | None = None) -> QuantizedWeight:
        """`names` are those of the matrices that `codes` joins. In a stack, each `expert` may have its own scale."""
        if not self.wanted or codes.input_kind is None or codes.kind not in ("fp8", "int8"):
            return codes.pack()
        if obstacle := self._obstacle(codes, names):
            self.obstacles[obstacle] += names
            return codes.pack()
        if not codes.input_is_static:
            return codes.pack(rounds_input=True)
        scales = [self.scales[name].float().flatten() for name in names]
        if expert is not None:
            scales = [each[expert : expert + 1] if len(each) > 1 else each for each in scales]
        return codes.pack(rounds_input=True, input_scale=max(each.max() for each in scales))

    def _obstacle(self, codes: Codes, names: tuple[str, ...]) -> str | None:
        if codes.input_kind != codes.kind:
            return f"the checkpoint has {codes.input_kind} activations with {codes.kind} weights"
        if codes.order is not None:
            return "its inputs are reordered"
        if codes.input_is_static and not all(name in self.scales for name in names):
            return "the static scale of its input is missing"
        return obstacle_to_rows(codes.rounded)

    def warn(self) -> None:
        for obstacle, names in self.obstacles.items():
            warnings.warn(
                f"opweld: {listed(set(names))} run with 16-bit activations, since {obstacle}."
                ' activations="16-bit" asks for that, with no warning',
                stacklevel=1,
            )
