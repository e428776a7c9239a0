"""Sums of a model's weights, which show a change that leaves no trace but in the values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.graph_passes.cudagraphs.recordings import Recordings, captures_to_try

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Checksums:
    """For weights that keep their layouts. Launching a sum for each takes several times as long as reading them."""

    def __init__(self, device: torch.device, records: bool) -> None:
        self._device = device
        self._recordings = Recordings(device, captures_to_try(may_draw=False) if records else [])

    def __call__(self, weights: Sequence[Tensor]) -> Tensor:
        """As bytes, which the next call may overwrite."""
        if any(weight.device != self._device for weight in weights):
            return self._compute(weights)
        recording = self._recordings.get(tuple(map(Tensor.data_ptr, weights)), lambda: self._compute(weights))
        if recording is None:
            return self._compute(weights)
        recording.graph.replay()
        return recording.outputs

    def _compute(self, weights: Sequence[Tensor]) -> Tensor:
        return torch.cat([_checksum(weight).to(self._device).view(torch.uint8) for weight in weights])


def _checksum(weight: Tensor) -> Tensor:
    """torch would first copy the weight to any other dtype."""
    if weight.is_floating_point() and weight.itemsize > 1:
        return weight.sum(dtype=torch.promote_types(weight.dtype, torch.float32))[None]
    return weight.view(integers := _INTEGERS[weight.itemsize]).sum(dtype=integers)[None]
