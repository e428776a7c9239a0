"""Tiles of the convolution kernels."""

from dataclasses import dataclass, replace

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above
from opweld.fake_impls.conv import MAX_TAPS

# Backward needs the first step to cover the history, so this is no fewer than the taps.
TOKENS_IN_FLIGHT = MAX_TAPS
MAX_BLOCK_STATE = 16
SEARCHED_TOKENS = 256
# Spans are cut so that this many warps on each SM share the work evenly, and their registers must fit.
RESIDENT_WARPS = 16
MAX_BACKWARD_REGISTERS = 2048 // RESIDENT_WARPS


@dataclass(frozen=True)
class ConvTiles:
    block_d: int
    block_t: int
    """Loaded together, in one step of a program."""
    span: int
    """The tokens that a program owns."""
    num_warps: int


def forward_tiles(gpu: DeviceInfo, batch: int, D: int, T: int, W: int, element_size: int) -> ConvTiles:
    if T <= TOKENS_IN_FLIGHT:
        return whole_sequence_tiles(gpu, batch, D, T)
    block_d, num_warps = _block_d_and_warps(D, (16 if W <= 4 else 8) // element_size)
    steps = _steps(gpu, batch * ceil_div(D, block_d) * num_warps, T, limit=4)
    return ConvTiles(block_d, TOKENS_IN_FLIGHT, steps * TOKENS_IN_FLIGHT, num_warps)


def whole_sequence_tiles(gpu: DeviceInfo, batch: int, D: int, T: int) -> ConvTiles:
    """A decode step waits on latency, so a thread takes a single channel until the GPU is full."""
    block_d, num_warps = _block_d_and_warps(D, 1 if batch * D <= 1024 * gpu.num_sms else 4)
    return ConvTiles(block_d, min(power_of_two_above(T), TOKENS_IN_FLIGHT), T, num_warps)


def varlen_update_tiles(gpu: DeviceInfo, num_seqs: int, D: int, T: int, W: int) -> ConvTiles:
    """For the start of each sequence. Most have one token, and in a step of only such, the span is all there can be."""
    return replace(whole_sequence_tiles(gpu, num_seqs, D, 1), span=T if max(num_seqs, TOKENS_IN_FLIGHT) >= T else W - 1)


def backward_tiles(gpu: DeviceInfo, batch: int, D: int, T: int, W: int, element_size: int) -> ConvTiles:
    """Spans are long, since each leaves a row of partial sums, and end where the overrun fills the last step."""
    block_d, num_warps = _block_d_and_warps(D, (8 if W <= 4 else 4) // element_size)
    steps = max(_steps(gpu, batch * ceil_div(D, block_d) * num_warps, T, limit=16), 2)
    return ConvTiles(block_d, TOKENS_IN_FLIGHT, steps * TOKENS_IN_FLIGHT - (W - 1), num_warps)


def _block_d_and_warps(D: int, per_thread: int) -> tuple[int, int]:
    block_d = min(power_of_two_above(D, least=32), 128 * per_thread)
    return block_d, max(block_d // (32 * per_thread), 1)


def _steps(gpu: DeviceInfo, warps_across: int, T: int, limit: int) -> int:
    return min(ceil_div(warps_across * T, RESIDENT_WARPS * gpu.num_sms * TOKENS_IN_FLIGHT), limit)
