"""The layers that share a launch, whose tiles of outputs are numbered one after the other as slots."""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Layers:
    """What is compiled into a kernel about them."""

    count: int
    outputs: tuple[int, ...]
    biased: tuple[bool, ...]
    num_pid_n: int
    first_up_strip: int
    clamped: bool
    """Whether a clamp follows. It makes an infinity finite again, so that one must not turn into NaN."""


@triton.jit
def locate_layer(
    slot: tl.tensor, L: tl.constexpr, BLOCK_N: tl.constexpr, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A slot's layer, its tile there and that layer's outputs. A gate and its up layer count as the first."""
    COUNT: tl.constexpr = 1 if GATED else L.count
    layer, pid_n, N = slot * 0, slot, L.outputs[0]
    for LAYER in tl.static_range(1, COUNT):
        later = (layer == LAYER - 1) & (pid_n >= tl.cdiv(L.outputs[LAYER - 1], BLOCK_N))
        pid_n -= tl.where(later, tl.cdiv(L.outputs[LAYER - 1], BLOCK_N), 0)
        layer, N = layer + later.to(tl.int32), tl.where(later, L.outputs[LAYER], N)
    return layer, pid_n, N


@triton.jit
def of_layer(pointers: tl.tuple, layer: tl.tensor) -> tl.tensor:
    chosen = pointers[0]
    for LAYER in tl.static_range(1, len(pointers)):
        chosen = tl.where(layer == LAYER, pointers[LAYER], chosen)
    return chosen
